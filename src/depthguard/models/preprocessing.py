"""What a model expects of its input."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from depthguard.errors import DepthguardError

Shape = tuple[int, int, int]  # channels, height, width


@dataclass(frozen=True)
class Preprocessing:
    """``channels`` and ``size`` are None until the model's source or the fitting data settles them."""

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    channels: int | None = None
    size: tuple[int, int] | None = None
    # Files of another size are always resized. Arrays are refused, unless a size was asked for.
    resize_arrays: bool = False
    # The share of the shorter side that a central crop keeps. None stretches the whole image.
    crop: float | None = 1.0
    interpolation: str = "bilinear"
    # Half of an odd margin is rounded to an even number, as in torchvision, or down, as in transformers.
    margin_rounds_down: bool = False

    @property
    def shape(self) -> Shape:
        assert self.channels is not None and self.size is not None
        return (self.channels, *self.size)

    def overridden(self, mean: Any, std: Any, size: Any) -> Self:
        """With whichever of these the user gave, checked."""
        if (mean is None) != (std is None):
            raise DepthguardError("only one of mean and std was given: give both, or neither")
        result = self
        if mean is not None:
            result = replace(result, mean=channel_values(mean, "mean"), std=channel_values(std, "std"))
        if size is not None:
            sides = np.asarray(size)
            if sides.shape not in ((), (2,)) or sides.dtype.kind not in "iu" or sides.min() < 1:
                raise DepthguardError(f"size={size!r}: give a number of pixels from 1 up, or (height, width)")
            height, width = np.broadcast_to(sides, 2).tolist()
            result = replace(result, size=(height, width), resize_arrays=True)
        return result

    def window(self, width: int, height: int) -> tuple[float, float, float, float]:
        """The part of a picture that is resized to ``size``: left, top, right and bottom.

        Training pipelines resize to whole pixels and then cut out the centre. Resizing this window gives
        the same pixels, without the intermediate picture, which is huge for a narrow strip.
        """
        assert self.size is not None
        if self.crop is None:
            return 0, 0, width, height
        rows, columns = self.size
        scale = max(_whole(columns / self.crop) / width, _whole(rows / self.crop) / height)

        def span(length: int, kept: int) -> tuple[float, float]:
            resized = max(_whole(length * scale), kept)
            start = (resized - kept) // 2 if self.margin_rounds_down else round((resized - kept) / 2)
            return start * length / resized, (start + kept) * length / resized

        (left, right), (top, bottom) = span(width, columns), span(height, rows)
        return left, top, right, bottom


def _whole(length: float) -> int:
    return int(length + 1e-6)


def channel_values(values: Any, name: str) -> tuple[float, ...] | None:
    """A mean or a standard deviation, however it was given, as one number for each channel."""
    if values is None:
        return None
    try:
        array = np.asarray(values.detach().cpu() if torch.is_tensor(values) else values, float).ravel()
    except (TypeError, ValueError):
        array = np.empty(0)
    if not array.size or not np.isfinite(array).all() or (name == "std" and (array <= 0).any()):
        kind = "positive numbers" if name == "std" else "numbers"
        raise DepthguardError(f"{name}={values!r} is not valid: give {kind}, one for each channel")
    if name == "mean" and array.max() > 1:
        raise DepthguardError(f"mean={values!r} is not for pixels in [0, 1]: divide mean and std by 255")
    return tuple(array.tolist())
