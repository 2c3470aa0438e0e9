"""A linear resize that is near the real one, for gradients: a matrix for the rows and one for the columns.

The real preprocessing may be anyone's code. So it is watched at work: ramps show where each of the model's
pixels lies on the file, and noise shows which of the usual filters is nearest.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from depthguard.models.picture_functions import pattern_picture
from depthguard.models.preprocessing import Preprocessing
from depthguard.models.resizing import Size, as_pixels

_GREYS = np.linspace(0, 1, 6)
_EDGE = 3  # pixels, within which a filter bends a ramp


def _box(distance: Tensor) -> Tensor:
    return ((distance > -0.5) & (distance <= 0.5)).float()


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance.abs()).clamp_min(0)


def _cubic(distance: Tensor) -> Tensor:
    """Keys' kernel, with a = −0.5."""
    d = distance.abs()
    return torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, -0.5 * (d - 1) * (d - 2) ** 2 * (d < 2))


@dataclass(frozen=True)
class Axis:
    """Where the centre of each of the model's pixels lies along one side of the file."""

    places: Tensor
    length: int  # of that side

    @property
    def step(self) -> float:
        return abs(float(self.places[-1] - self.places[0])) / max(len(self.places) - 1, 1)

    @property
    def share(self) -> float:
        """Of the file's side, which the model sees."""
        return min(self.step * len(self.places) / self.length, 1.0)

    def weights(self, kernel: Callable[[Tensor], Tensor], antialias: bool) -> Tensor:
        """Pillow widens its filter as it shrinks a picture, and OpenCV does not. Padding gets no weight."""
        width = max(self.step, 1.0) if antialias else 1.0
        weights = kernel((torch.arange(self.length) + 0.5 - self.places[:, None]) / width)
        is_inside = (self.places >= 0) & (self.places <= self.length)

        return weights / weights.sum(1, keepdim=True).clamp_min(1e-3) * is_inside[:, None]


@dataclass(frozen=True)
class LinearResize:
    rows: Tensor  # the model's × the file's
    columns: Tensor
    colours: Tensor  # likewise, for the channels

    @classmethod
    def near(cls, preprocessing: Preprocessing, size: Size) -> Self:
        """For files of this size."""
        down, across = locate(preprocessing, size)
        colours = _colour_matrix(preprocessing, size)

        pattern = as_pixels(pattern_picture(size, preprocessing.file_mode))
        real = preprocessing.fit_file(pattern)

        def error(candidate: Self) -> float:
            """In the fine detail, which padding and tone curves hardly touch."""
            return float((candidate(pattern[None])[0] - real).diff().abs().mean())

        candidates = (
            cls(down.weights(kernel, antialias), across.weights(kernel, antialias), colours)
            for kernel in (_triangle, _cubic, _box)
            for antialias in (True, False)
        )
        return min(candidates, key=error)

    def __call__(self, x: Tensor) -> Tensor:
        resized = self.rows.to(x) @ x @ self.columns.to(x).T

        return torch.einsum("dc,nchw->ndhw", self.colours.to(x), resized)

    def spread(self, change: Tensor) -> Tensor:
        """A change to the model's pixels, laid on the parts of the file that they come from."""
        rows, columns, colours = (
            _shares(matrix).to(change) for matrix in (self.rows, self.columns, self.colours)
        )

        return torch.einsum("dc,ndhw->nchw", colours, rows.T @ change @ columns)

    def central(self, side: int) -> Self:
        """For a square of the model's pixels at the centre, from just the part of a file that makes them."""

        def block(matrix: Tensor) -> Tensor:
            first = max(len(matrix) - side, 0) // 2
            lines = matrix[first : first + side]
            used = lines.any(0).nonzero()[:, 0]
            return lines[:, used[0] : used[-1] + 1]

        return replace(self, rows=block(self.rows), columns=block(self.columns))


def locate(preprocessing: Preprocessing, size: Size) -> tuple[Axis, Axis]:
    """The model's rows and columns, on a file of this size."""
    height, width = size

    def seen(values: Tensor) -> np.ndarray:
        return preprocessing.fit_file(values.expand(preprocessing.file_channels, *size)).mean(0).numpy()

    flats = np.stack([seen(torch.tensor(grey)) for grey in _GREYS])
    change = np.abs(flats[-1] - flats[0])
    is_picture = change >= 0.9 * change.max()
    tones = flats[:, is_picture].mean(1)

    def axis(ramp: np.ndarray, inside: np.ndarray, length: int) -> Axis:
        """``ramp`` rises along its rows."""
        lines = np.flatnonzero(inside.any(1))
        if len(lines) > 4 * _EDGE:
            lines = lines[_EDGE:-_EDGE]

        order = tones.argsort()
        values = (ramp * inside).sum(1)[lines] / inside.sum(1)[lines]
        places = np.interp(values, tones[order], _GREYS[order]) * length
        step, first = np.polyfit(lines, places, 1) if len(lines) > 1 else (length, length * (0.5 - lines[0]))

        return Axis(torch.from_numpy(first + step * np.arange(len(ramp))).float(), length)

    # Dithered along the other side, so that a line's mean is finer than one level.
    dither = (torch.arange(max(size)) * 0.618 % 1 - 0.5) / 255
    down = (torch.arange(height)[:, None] + 0.5) / height + dither[:width]
    across = (torch.arange(width) + 0.5) / width + dither[:height, None]

    return axis(seen(down), is_picture, height), axis(seen(across).T, is_picture.T, width)


def _shares(matrix: Tensor) -> Tensor:
    return matrix.abs() / matrix.abs().sum(0).clamp_min(1e-6)


def _colour_matrix(preprocessing: Preprocessing, size: Size) -> Tensor:
    """A function may turn colour into grey, or swap channels."""
    channels = preprocessing.file_channels

    def seen(colour: Tensor) -> Tensor:
        return preprocessing.fit_file(colour[:, None, None].expand(channels, *size)).mean((1, 2))

    grey = torch.full((channels,), 0.4)
    matrix = torch.stack([seen(grey + 0.2 * unit) - seen(grey) for unit in torch.eye(channels)], 1)

    return matrix / matrix.abs().sum(1, keepdim=True).clamp_min(1e-6)
