"""What a decoder gives: the frames of a file, upright, with their values as they are stored."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

import numpy as np
from PIL import Image

Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class Raster:
    """A frame that an 8-bit Pillow picture cannot hold: it has more bits, or more bands."""

    values: np.ndarray  # H×W×bands
    bits: int  # the depth that the file states
    colours: int  # how many of the first bands make the picture
    alpha: int | None = None  # the band that holds opacity
    white_is_zero: bool = False
    may_be_clipped: bool = False  # Pillow's ``convert`` would cut it off at 255, where others scale it

    @classmethod
    def of(cls, values: np.ndarray, bits: int, *, white_is_zero: bool = False) -> "Raster":
        """H×W or H×W×bands values, where no band is special."""
        values = np.atleast_3d(values)
        return cls(values, bits, colours=values.shape[2], white_is_zero=white_is_zero)


@dataclass(frozen=True)
class Turned:
    """A frame that was turned upright, as its orientation tag asks. Many programs ignore that tag."""

    upright: Image.Image | Raster
    orientation: int  # from 2 to 8


Frame = Image.Image | Raster | Turned


def turned(frame: Image.Image | Raster, orientation: object) -> Frame:
    return (
        Turned(frame, int(orientation)) if isinstance(orientation, int) and 2 <= orientation <= 8 else frame
    )


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """``ImageOps.exif_transpose`` for H×W×bands values."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    if orientation in (3, 4, 7, 8):
        values = values[::-1]

    return values


def size_of(frame: Frame) -> Size:
    if isinstance(frame, Turned):
        return size_of(frame.upright)
    if isinstance(frame, Raster):
        return frame.values.shape[1], frame.values.shape[0]

    return frame.size


class Decoder(Protocol):
    """One open file. Both methods go through its frames in the same order, as far as they are asked."""

    def sizes(self) -> Iterator[Size]:
        """From the headers alone. A frame with many bands may count as several times its height."""

    def frames(self) -> Iterator[Frame]:
        """The caller may change a frame, and is done with it before it asks for the next."""


@dataclass(frozen=True)
class Both:
    """One file in two formats."""

    first: Decoder
    second: Decoder

    def sizes(self) -> Iterator[Size]:
        return chain(self.first.sizes(), self.second.sizes())

    def frames(self) -> Iterator[Frame]:
        return chain(self.first.frames(), self.second.frames())
