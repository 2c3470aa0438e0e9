"""The one way from a batch to its verdicts, its rows and its lines in the log.

``Guard``, ``Monitor``, ``LoggedGuard``, the service and the scan all call ``check``. They differ only in
where the batch comes from, and in whether there is a monitor and a log.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from depthguard.data.batch import Batch
from depthguard.guard.fitted import FittedGuard
from depthguard.guard.verdicts import Verdicts, judge, merge_readings
from depthguard.monitor.marks import Marks
from depthguard.pipeline.rows import Row

# Takes a batch and the p-value of each input. Gives None if the history could not be consulted.
Observe = Callable[[Batch, np.ndarray], Marks | None]


@dataclass(frozen=True)
class Checked:
    """All but the batch and the rows leave out the inputs that could not be read."""

    batch: Batch
    fpr: float
    verdicts: Verdicts
    worst: np.ndarray  # the row of the batch that holds each input's most suspicious reading
    marks: Marks | None

    @cached_property
    def rows(self) -> list[Row]:
        """One for each input."""
        read = iter(range(len(self.verdicts)))

        return [
            Row.of(one, self.verdicts, self.marks, next(read), self.fpr)
            if one.n_readings
            else Row(one.name, one.error)
            for one in self.batch.inputs
        ]


def check(
    guard: FittedGuard,
    batch: Batch,
    fpr: float,
    *,
    explain: bool = False,
    monitor: Observe | None = None,
    log: Callable[[Checked], None] | None = None,
) -> Checked:
    readings = judge(guard, batch.pixels, fpr, explain=explain)
    verdicts, worst = merge_readings(guard, readings, batch, fpr)

    marks = monitor(batch, verdicts.p_value) if monitor else None
    checked = Checked(batch, fpr, verdicts, worst, marks)

    if log:
        log(checked)

    return checked
