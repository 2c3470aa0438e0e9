"""What finding gives: images that are not read yet, and labels that are not checked yet."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from depthguard.data.files import Encoded
from depthguard.data.imageset import ImageSet
from depthguard.errors import DepthguardError

Array = np.ndarray | Tensor
# An image that is no array: a file, on disk or in memory, or one that Pillow holds.
Picture = str | os.PathLike | Encoded | Image.Image

_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class Stack:
    """An array of images that can only be read from first to last, as in a compressed file."""

    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: Callable[[int], Iterator[np.ndarray]]  # so many rows at a time

    @classmethod
    def of(cls, x: np.ndarray) -> "Stack":
        def chunks(size: int) -> Iterator[np.ndarray]:
            for start in range(0, len(x), size):
                yield x[start : start + size]

        return cls(x.shape, x.dtype, chunks)

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 0

    def rows(self) -> Iterator[np.ndarray]:
        row_bytes = max(math.prod(self.shape[1:]) * self.dtype.itemsize, 1)
        for chunk in self.chunks(max(_CHUNK_BYTES // row_bytes, 1)):
            yield from chunk


@dataclass(frozen=True)
class TextLabels:
    """Labels as folders or a table spell them, to be matched with the model's classes."""

    texts: Sequence[str]  # one for each image
    places: Mapping[str, str]  # where each distinct text stands, for the messages
    wordnet: Sequence[str] = ()  # all the WordNet ids of the data set, if it lists them


@dataclass(frozen=True)
class Part:
    """Images that were found together. Most inputs are one part; a loader has one for each batch."""

    # In a sequence, each image is a Picture or an array of its own.
    images: Array | Stack | ImageSet | Sequence[Any]
    labels: Any = None  # class indices in any form, TextLabels, or None. A Stack has none
    # For a sequence that should not be kept: a stream's pictures may be huge, or hold files open.
    read_at_once: bool = False
    names: Sequence[str] = ()  # of the classes that the labels number, if the data set has its own list


def no_images() -> DepthguardError:
    return DepthguardError("there are no images in the data: give at least one")
