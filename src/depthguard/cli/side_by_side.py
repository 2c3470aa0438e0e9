"""How much a new guard disputes, and its verdicts on the user's images beside the old one's."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.table import Table

from depthguard.api.guard import Guard, fitted
from depthguard.cli.terminal import say
from depthguard.data.marks_file import read_marks
from depthguard.errors import DepthguardError, warn
from depthguard.guard.file.stored import StoredGuard
from depthguard.guard.verdicts import Verdicts
from depthguard.numerics.conformal import images_needed


def disputes_text(guard: Guard) -> str:
    counts = guard.describe()["disputes"]
    if counts is not None:
        return (
            f"It will dispute about {counts['disputed'] / counts['images']:.1%} of such traffic: "
            f"{counts['disputed']} of {counts['images']} calibration images, of which the model has "
            f"{counts['wrong']} wrong."
        )
    if fitted(guard).record.disputes is None:
        return "It disputes nothing, as an earlier release fitted it. `fit --like` makes one that does."

    return (
        f"It disputes nothing: that needs {images_needed(guard.fpr)} labelled calibration images that the "
        "model has right. `calibrate` can add them."
    )


def show_side_by_side(
    new: Guard, like: Path | None, feedback: Sequence[Path], honest: Mapping[str, Path]
) -> None:
    marks = [mark for table in feedback for mark in read_marks(table)] if like else []
    sets: dict[str, Any] = {
        "marked as attacks (trained on)": [mark.path for mark in marks if mark.is_attack],
        "marked honest (trained on)": [mark.path for mark in marks if not mark.is_attack],
        **{f"honest: {name}": folder for name, folder in honest.items()},
    }
    if not any(sets.values()):
        return

    old = _old_guard(like, new) if like else None
    guards = {"old": old, "new": new} if old else {"new": new}

    headings = [f"{verdict}, {name}" for verdict in ("flagged", "disputed") for name in guards]
    table = Table("", "images", *headings, box=None)
    for name, images in sets.items():
        try:
            found = [_check(guard, images) for guard in guards.values()] if images else []
        except DepthguardError as error:
            warn(f"{name} is not compared: {error}")
            continue

        if found:
            shares = [_share(verdicts, verdict) for verdict in ("flagged", "disputed") for verdicts in found]
            table.add_row(name, str(sum(map(len, found[0]))), *shares)

    say(table)


def _old_guard(path: Path, new: Guard) -> Guard | None:
    """On the same model, or else on the one that it remembers."""
    for classifier in (new.classifier, None):
        with suppress(DepthguardError):
            return Guard.load(path, classifier, new.witness if StoredGuard(path).record.witness else None)

    warn(f"the model of {path} is not at hand, so that guard is not compared: scan these images with both")
    return None


def _check(guard: Guard, images: Any) -> list[Verdicts]:
    """A mark may name an array's file, which cannot stand in a list."""
    return [guard.check(part) for part in (images if isinstance(images, list) else [images])]


def _share(found: list[Verdicts], verdict: str) -> str:
    columns = [getattr(verdicts, verdict) for verdicts in found]
    if columns[0] is None:
        return "–"

    return f"{sum(column.sum() for column in columns) / sum(map(len, columns)):.1%}"
