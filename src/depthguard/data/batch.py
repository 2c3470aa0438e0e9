"""Inputs that are read and ready for a check: the one form in which they travel."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Input:
    """One file, or one image of an array. Whatever is not known is None."""

    n_readings: int = 1  # none if it could not be read
    name: str | None = None
    error: str | None = None

    # For the log
    file: bytes | Path | None = None  # as it was sent
    sha256: str | None = None
    request_id: str | None = None
    index: int | None = None  # within its request

    # The sender
    client: str | None = None
    tenant: str | None = None
    address: str | None = None


@dataclass(frozen=True)
class Batch:
    pixels: Tensor  # as the model gets them: every reading of the first input, then of the next
    inputs: Sequence[Input]

    @classmethod
    def of(cls, pixels: Tensor) -> Self:
        """Images with one reading each."""
        return cls(pixels, [Input()] * len(pixels))

    @classmethod
    def join(cls, batches: Iterable["Batch"]) -> Self:
        batches = list(batches)
        pixels = batches[0].pixels if len(batches) == 1 else torch.cat([batch.pixels for batch in batches])

        return cls(pixels, [one for batch in batches for one in batch.inputs])

    def __len__(self) -> int:
        return len(self.pixels)

    def __reduce__(self) -> tuple[Any, ...]:
        """Between processes, an array is far quicker than a tensor."""
        return _from_array, (self.pixels.numpy(), self.inputs)

    @cached_property
    def counts(self) -> np.ndarray:
        """The number of readings of each input that could be read."""
        return np.array([one.n_readings for one in self.inputs if one.n_readings], np.int64)

    @property
    def firsts(self) -> np.ndarray:
        """The row of each such input's first reading."""
        return np.cumsum(self.counts) - self.counts

    def as_request(self, **shared: Any) -> Self:
        """With what all the inputs of one request have in common, and the place of each in it."""
        inputs = [replace(one, index=index, **shared) for index, one in enumerate(self.inputs)]

        return replace(self, inputs=inputs)


def _from_array(pixels: np.ndarray, inputs: Sequence[Input]) -> Batch:
    return Batch(torch.from_numpy(pixels), inputs)
