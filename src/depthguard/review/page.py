"""Reading the verdicts, and filling the page's template."""

import base64
import hashlib
import secrets
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from importlib.resources import files
from pathlib import Path

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from depthguard.atomic import replacing
from depthguard.errors import DepthguardError
from depthguard.evaluation import metrics
from depthguard.numerics.conformal import check_rate
from depthguard.review.cards import cards_of
from depthguard.review.pictures import logged_pictures, logged_pixels, scanned_pictures
from depthguard.review.sources import Placed, read_log, read_scan, timestamp
from depthguard.review.summary import Summary, Timeline

_COPIES = "files"  # beside the page, since a log deletes old images
_ID = ".id"  # in that folder. The browser keeps the marks under it, wherever the folder goes


def write_review(source: Path, page: Path, *, most: int, since: str | None, fpr: float | None) -> Summary:
    """``source`` is a log's folder or a scan's output. Only a log has times, and only a scan needs a rate."""
    is_log = source.is_dir()
    if is_log and fpr is not None:
        raise DepthguardError("a log records the rate of each verdict: leave --fpr out")
    if not is_log and since is not None:
        raise DepthguardError("a scan's output has no times: leave --since out")

    read = partial(read_log if is_log else read_scan, source)
    start = _start(since)
    if is_log:
        summary = Summary(Timeline.of_seconds(), most, lambda entry: bool(logged_pixels(source, entry)))
    else:
        summary = Summary(Timeline.of_rows(), most)

    _summarise(read(), summary, start)
    promise = summary.total.rate if is_log else summary.highest_flagged if fpr is None else check_rate(fpr)

    if not summary.total.images:
        raise DepthguardError(f"{source} holds no verdicts" + (f" since {since}" if since else ""))

    page.parent.mkdir(mode=0o700, parents=True, exist_ok=True)

    periods = summary.timeline.periods()
    if not is_log:
        periods = {row: replace(count, promised=promise * count.images) for row, count in periods.items()}

    gallery = summary.shown()
    probes = summary.probes.shown()
    shown = [*(entry for probe in probes for entry in probe.strip.values()), *gallery]

    copies = page.parent.resolve() / _COPIES
    copies.mkdir(mode=0o700, exist_ok=True)
    pictures = (logged_pictures if is_log else scanned_pictures)(source, shown, copies)
    cards = cards_of(shown, pictures, (entry for entry in read() if entry and entry.position >= start))

    script = (files("depthguard.review") / "templates/review.js").read_text("utf-8")
    template = _environment().get_template("review.html")
    html = template.render(
        source=source.resolve().name,
        is_log=is_log,
        script=script,
        script_hash="sha256-" + base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        summary=summary,
        periods=periods,
        review_id=_review_id(copies / _ID),
        copies=copies,
        cards=cards,
        gallery=[cards[entry.identity] for entry in gallery],
        probes=probes,
        promise=promise,
        promise_is_inferred=not is_log and fpr is None,
        interval=metrics.share(summary.total.flagged, summary.total.images)["interval"],
    )
    with replacing(page) as file:
        file.write(html.encode(errors="replace"))

    return summary


def _start(since: str | None) -> float:
    try:
        return 0 if since is None else timestamp(since)
    except ValueError:
        raise DepthguardError(f"--since {since} is no time: give 2026-03-01 or 2026-03-01T14:00") from None


def _summarise(entries: Iterable[Placed | None], summary: Summary, start: float) -> None:
    for entry in entries:
        if entry is None:
            summary.unread += 1
        elif entry.position >= start:
            summary.add(entry)
        else:
            summary.probes.illustrate(entry)


def _review_id(file: Path) -> str:
    if not file.exists():
        file.write_text(secrets.token_hex(8))

    return file.read_text()


def _environment() -> Environment:
    """The style sheet is the evaluation report's."""
    loaders = [PackageLoader("depthguard.review"), PackageLoader("depthguard.evaluation.report")]
    environment = Environment(
        loader=ChoiceLoader(loaders),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": lambda share: f"{100 * share:.3g}%",
        "count": lambda number: f"{number:,}",
        "time": lambda seconds: f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}",
        "duration": lambda seconds: str(timedelta(seconds=seconds)).removesuffix(", 0:00:00"),
    }

    return environment
