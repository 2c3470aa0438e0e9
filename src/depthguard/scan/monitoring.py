"""The monitor over a scan's rows, in input order, wherever they were scored."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from depthguard.api.guard import Guard, fitted
from depthguard.monitor.basis import Basis
from depthguard.monitor.history import History
from depthguard.monitor.settings import MonitorSettings
from depthguard.monitor.signatures import Signatures
from depthguard.scan.scoring import Scanned

_ROWS_AT_ONCE = 16
_NOW = 0.0  # stored traffic has no times, so nothing expires, and a scan repeats exactly


def new_history(guard: Guard) -> History:
    return History(Basis.of(fitted(guard)), MonitorSettings())


def mark_rows(history: History, rows: Iterable[Scanned]) -> Iterator[Scanned]:
    """Rows with an error are passed over."""
    remaining = iter(rows)
    while batch := list(islice(remaining, _ROWS_AT_ONCE)):
        marked = _marked(history, [row for row in batch if row.error is None])
        for row in batch:
            yield next(marked) if row.error is None else row


def _marked(history: History, rows: Sequence[Scanned]) -> Iterator[Scanned]:
    signatures = [row.signatures for row in rows if row.signatures is not None]
    marks = history.observe(
        Signatures.join(signatures),
        np.array([row.p_value for row in rows]),
        [row.client for row in rows],
        _NOW,
        counts=list(map(len, signatures)),
    )

    for query, row in enumerate(rows):
        yield replace(row, **marks.cells(query))
