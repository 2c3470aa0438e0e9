"""``depthguard review``."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from depthguard.atomic import refuse_another_kind, starts_with_text
from depthguard.cli.terminal import say
from depthguard.errors import DepthguardError


def review(
    source: Annotated[
        Path, typer.Argument(metavar="LOG_DIR|SCAN_FILE", help="From `serve --log` or `scan --out`.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for index.html.")],
    most: Annotated[
        int, typer.Option(min=0, help="Flagged images to show, and as many disputed ones.")
    ] = 200,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Read a log from this time, in UTC: 2026-03-01T14:00.")
    ] = None,
    fpr: Annotated[float | None, typer.Option(help="The rate that a scan ran at.")] = None,
) -> None:
    """Show what a guard flagged and disputed, as a page on which to mark it."""
    from depthguard.review.page import write_review

    if out.is_file():
        raise DepthguardError(f"--out {out} is a file: give a folder")

    page = out / "index.html"
    refuse_another_kind(page, "a review", partial(starts_with_text, text="<title>depthguard review"))

    summary = write_review(source, page, most=most, since=since, fpr=fpr)

    total = summary.total
    marks = f", and {summary.probes.marked:,} taken for probes" if summary.probes.monitored else ""
    say(f"Wrote {page}: {total.flagged:,} of {total.images:,} images were flagged{marks}.")
