"""The images of one request, before and after their check."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from depthguard.guard.rows import Row
from depthguard.monitor.marks import Marks
from depthguard.serving.checker import Checker


@dataclass(frozen=True)
class Submission:
    readings: Tensor  # as the model takes them. A file with transparency or frames has several
    counts: Sequence[int]  # of readings, for each image
    digests: Sequence[str]  # the SHA-256 of each image as it was sent; empty if there is no log
    names: Sequence[str] = ()  # of files


@dataclass(frozen=True)
class Checked:
    submission: Submission
    checker: Checker
    rows: Sequence[Row]  # one for each image
    worst: np.ndarray  # the most suspicious reading of each image
    marks: Marks | None  # None if there is no monitor, or it was not consulted
