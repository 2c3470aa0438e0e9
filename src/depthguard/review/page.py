"""Reading the verdicts, and filling the page's template."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from importlib.resources import files
from pathlib import Path

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from depthguard.atomic import replacing
from depthguard.data import log_files
from depthguard.errors import DepthguardError
from depthguard.evaluation import metrics
from depthguard.numerics.conformal import check_rate
from depthguard.review import pictures
from depthguard.review.sources import Placed, read_log, read_scan, timestamp
from depthguard.review.summary import Summary, Timeline

_SIGNALS_SHOWN = 3
_COPIES = "files"  # beside the page: images that a log may yet delete, or that have no file of their own


@dataclass(frozen=True)
class ShownRow:
    entry: Placed
    thumbnail: str | None  # a URI
    signals: dict[str, float]  # those that raised the score most
    file: Path | None  # what a mark names


def write_review(source: Path, page: Path, *, most: int, since: str | None, fpr: float | None) -> Summary:
    """``source`` is a log's folder or a scan's output. Only a log has times, and only a scan needs a rate."""
    is_log = source.is_dir()
    if is_log and fpr is not None:
        raise DepthguardError("a log records the rate of each verdict: leave --fpr out")
    if not is_log and since is not None:
        raise DepthguardError("a scan's output has no times: leave --since out")

    if is_log:
        summary = Summary(Timeline.of_seconds(), most, partial(pictures.is_kept, source))
        _summarise(read_log(source), summary, _start(since))
        promise = summary.total.rate
    else:
        summary = Summary(Timeline.of_rows(), most)
        _summarise(read_scan(source), summary, 0)
        promise = summary.highest_flagged if fpr is None else check_rate(fpr)

    if not summary.total.images:
        raise DepthguardError(f"{source} holds no verdicts" + (f" since {since}" if since else ""))

    page.parent.mkdir(mode=0o700, parents=True, exist_ok=True)

    periods = summary.timeline.periods()
    if not is_log:
        periods = {row: replace(count, promised=promise * count.images) for row, count in periods.items()}

    flagged = summary.shown()
    probes = summary.probes.shown()
    entries = list(flagged)
    for probe in probes:
        entries += probe.strip.values()

    copies = page.parent.resolve() / _COPIES
    found = (_logged_exhibits if is_log else _scanned_exhibits)(source, entries, copies)
    thumbnails = {exhibit.entry.identity: exhibit.thumbnail for exhibit in found}

    script = (files("depthguard.review") / "templates/marks.js").read_text("utf-8")
    template = _environment().get_template("review.html")
    html = template.render(
        source=source.resolve().name,
        is_log=is_log,
        script=script,
        script_hash="sha256-" + base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        summary=summary,
        periods=periods,
        exhibits=found[: len(flagged)],
        probes=probes,
        thumbnails=thumbnails,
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


def _logged_exhibits(folder: Path, entries: Sequence[Placed], copies: Path) -> list[ShownRow]:
    uploads = log_files.uploads(folder)

    exhibits = []
    for entry in entries:
        assert entry.sha256 is not None
        thumbnail = pictures.logged_thumbnail(folder, entry.sha256)
        signals = pictures.logged_signals(folder, entry.sha256)
        kept = uploads.get(entry.sha256) or pictures.logged_pixels(folder, entry.sha256)

        copy = None
        if thumbnail and kept and entry.flagged:
            with suppress(FileNotFoundError):  # the running service has just removed it
                copy = pictures.write_copy(copies, kept.read_bytes(), kept.suffix)

        exhibits.append(ShownRow(entry, thumbnail, _fired(signals), copy))

    return exhibits


def _scanned_exhibits(scan: Path, entries: Sequence[Placed], copies: Path) -> list[ShownRow]:
    found = pictures.scanned_pictures(scan, entries, copies)

    exhibits = []
    for entry in entries:
        thumbnail, file = found.get(entry.input or "", (None, None))
        exhibits.append(ShownRow(entry, thumbnail, _fired(entry.signals), file))

    return exhibits


def _fired(signals: dict[str, float]) -> dict[str, float]:
    largest = sorted(signals, key=signals.__getitem__, reverse=True)[:_SIGNALS_SHOWN]
    return {name: signals[name] for name in largest if signals[name] > 0}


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
