"""A reviewer's marks: a table with the columns ``file`` and ``verdict``."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from depthguard.data import tables
from depthguard.errors import DepthguardError

_COLUMN = "verdict"
_IS_ATTACK = {"honest": False, "attack": True}


@dataclass(frozen=True)
class Mark:
    place: str  # its table and line
    path: Path
    is_attack: bool


def read_marks(table: Path) -> list[Mark]:
    """A row with an empty verdict is not reviewed yet, and is left out."""
    marks = []
    for entry in tables.read_table(table, _COLUMN):
        place = f"{table}, line {entry.line}"
        verdict = (entry.extra or "").lower()
        if not verdict:
            continue

        if verdict not in _IS_ATTACK:
            raise DepthguardError(f"{place}: {entry.extra!r} is no verdict; write honest or attack")
        if not entry.path.is_file():
            raise DepthguardError(
                f"{place}: the file {entry.path} does not exist; give a full path, or one from the table"
            )
        marks.append(Mark(place, entry.path, _IS_ATTACK[verdict]))

    if not marks:
        raise DepthguardError(f"{table} holds no mark: give each reviewed file the verdict honest or attack")

    return marks


def holds_marks(path: Path) -> bool:
    if path.suffix.lower() in tables.SUFFIXES:
        with suppress(DepthguardError):
            return any((entry.extra or "").lower() != "attack" for entry in tables.read_table(path, _COLUMN))

    return False
