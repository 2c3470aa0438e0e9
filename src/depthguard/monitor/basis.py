"""What a history needs to know of a guard."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from depthguard.guard.calibration import Calibration
from depthguard.guard.fitted import FittedGuard
from depthguard.numerics.noise import derive_key


@dataclass(frozen=True)
class Basis:
    key: int  # for a new history, which then keeps it whatever guard comes next
    likeness: np.ndarray | None  # the `grouping_levels` of clean images, unless the guard is too old
    calibration_sizes: tuple[int, ...]  # of each set of scores that a p-value may come from

    @classmethod
    def of(cls, guard: FittedGuard) -> Self:
        record = guard.record

        return cls(
            key=derive_key("monitor", record.seed, int(record.images["fitting"].sum())),
            likeness=None if record.likeness is None else record.likeness.numpy(),
            calibration_sizes=_sizes(guard.calibration),
        )


def _sizes(calibration: Calibration) -> tuple[int, ...]:
    sizes = [len(calibration.scores)]
    if calibration.labels is not None:
        sizes += [len(calibration.group(label).scores) for label in range(calibration.n_classes)]

    return tuple(sizes)
