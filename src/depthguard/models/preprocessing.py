"""What a model expects of its input."""

from dataclasses import dataclass
from typing import Any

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

    @property
    def shape(self) -> Shape:
        assert self.channels is not None and self.size is not None
        return (self.channels, *self.size)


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
