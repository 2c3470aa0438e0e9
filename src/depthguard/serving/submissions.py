"""The images of one request, decoded."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Submission:
    readings: np.ndarray  # as the model takes them. A file with transparency or frames has several
    counts: Sequence[int]  # of readings, for each image
    digests: Sequence[str]  # the SHA-256 of each image as it was sent; empty if there is no log
    names: Sequence[str] = ()  # of files
    files: Sequence[bytes] = ()  # as they were sent; empty if there is no log
