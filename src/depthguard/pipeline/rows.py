"""One image's verdict, as scans, answers, the log and the review all hold it. Its fields are the columns."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, Self, get_args, get_type_hints

import numpy as np

from depthguard.data.batch import Input
from depthguard.guard.verdicts import Verdicts
from depthguard.monitor.marks import Marks

Cells = dict[str, Any]  # JSON values, by column

SIGNAL = "signal_"  # starts the column of each group of signals


@dataclass(frozen=True)
class Row:
    """Whatever does not apply is None. A row with an error has no verdict."""

    input: str | None = None
    error: str | None = None

    # The guard's verdict
    label: int | None = None
    class_name: str | None = None
    confidence: float | None = None
    score: float | None = None
    p_value: float | None = None
    flagged: bool | None = None
    signals: dict[str, float] = field(default_factory=dict)
    disputed: bool | None = None
    dispute_p_value: float | None = None
    second_label: int | None = None
    second_class_name: str | None = None

    # The monitor's
    monitored: bool | None = None
    probing: bool | None = None
    marked_by: str | None = None
    cluster: int | None = None

    # The sender
    client: str | None = None
    tenant: str | None = None
    address: str | None = None

    # The request, in a log
    time: str | None = None
    request_id: str | None = None
    index: int | None = None
    sha256: str | None = None
    fpr: float | None = None
    guard: str | None = None
    sampled: bool | None = None  # it passed, and was drawn to be kept for review

    @classmethod
    def of(cls, one: Input, verdicts: Verdicts, marks: Marks | None, image: int, fpr: float) -> Self:
        """``image`` is the input's place among the verdicts and the marks."""
        cells: Cells = {
            column: _plain(values[image])
            for column, values in vars(verdicts).items()
            if column in _KINDS and values is not None
        }
        cells |= {column: value for column, value in vars(one).items() if column in _KINDS}
        cells |= {"probing": False} if marks is None else marks.cells(image)

        signals = {name: _plain(values[image]) for name, values in verdicts.signals.items()}
        return cls(one.name, signals=signals, monitored=marks is not None, fpr=fpr, **cells)

    @classmethod
    def parse(cls, cells: Mapping[str, Any]) -> Self:
        """From JSON values, or from text as CSV holds it. Other columns are passed over."""
        filled = {column: value for column, value in cells.items() if value not in (None, "")}
        known = {
            column: _parsed(value, kind_of(column)) for column, value in filled.items() if column in _KINDS
        }
        signals = {
            column.removeprefix(SIGNAL): float(value)
            for column, value in filled.items()
            if column.startswith(SIGNAL)
        }

        return cls(**known, signals=signals)

    @property
    def has_verdict(self) -> bool:
        return None not in (self.label, self.p_value, self.flagged)

    @property
    def driver(self) -> str | None:
        """The group of signals that added most to the score."""
        finite = {name: value for name, value in self.signals.items() if math.isfinite(value)}

        return max(finite, key=finite.__getitem__, default=None)

    def cells(self, columns: Iterable[str]) -> Cells:
        return {column: self.cell(column) for column in columns}

    def cell(self, column: str) -> Any:
        if not column.startswith(SIGNAL):
            return getattr(self, column)

        value = self.signals.get(column.removeprefix(SIGNAL), math.nan)
        return value if math.isfinite(value) else None


_KINDS: dict[str, type] = {
    column: get_args(hint)[0] for column, hint in get_type_hints(Row).items() if NoneType in get_args(hint)
}


def kind_of(column: str) -> type:
    """The type of a column's values."""
    if column.startswith(SIGNAL):
        return float

    return str if column == "driver" else _KINDS[column]


def _parsed(value: Any, kind: type) -> Any:
    if kind is not bool:
        return kind(value)
    if str(value).lower() not in ("true", "false"):
        raise ValueError(f"{value!r} is neither true nor false")

    return str(value).lower() == "true"


def _plain(value: Any) -> Any:
    """A JSON value. A 32-bit number becomes the shortest decimal that reads back as the same."""
    if isinstance(value, np.float32):
        return float(str(value))

    return value.item() if isinstance(value, np.generic) else value
