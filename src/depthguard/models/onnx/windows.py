"""ONNX's convolutions, pooling and resizing, in torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.models.onnx.shaping import Integers, integers


@dataclass(frozen=True)
class Window:
    """Each list has a value for each axis of the picture."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    @classmethod
    def over(
        cls,
        x: Tensor,
        kernel_shape: Sequence[int],
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        pads: Sequence[int] | None = None,
        auto_pad: str = "NOTSET",
    ) -> Self:
        rank = len(kernel_shape)
        strides = list(strides or [1] * rank)
        dilations = list(dilations or [1] * rank)
        pads = list(pads or [0] * 2 * rank)

        if auto_pad.startswith("SAME"):
            for axis, length in enumerate(x.shape[2:]):
                reach = (kernel_shape[axis] - 1) * dilations[axis] + 1
                total = max((math.ceil(length / strides[axis]) - 1) * strides[axis] + reach - length, 0)
                pads[axis] = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
                pads[rank + axis] = total - pads[axis]

        return cls(list(kernel_shape), strides, dilations, pads[:rank], pads[rank:])

    def padded(self, x: Tensor, value: float = 0) -> Tensor:
        amounts = []
        for before, after in zip(self.before[::-1], self.after[::-1], strict=True):
            amounts += [before, after]

        return F.pad(x, amounts, value=value) if any(amounts) else x

    def trimmed(self, pooled: Tensor, x: Tensor) -> Tensor:
        """Without a last window that starts in the padding, as rounding up can give."""
        for axis, length in enumerate(x.shape[2:]):
            most = math.ceil((length + self.before[axis]) / self.strides[axis])
            pooled = pooled.narrow(2 + axis, 0, min(pooled.shape[2 + axis], most))

        return pooled


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    **options: Any,
) -> Tensor:
    window = Window.over(x, weight.shape[2:], **options)
    function = getattr(F, f"conv{x.ndim - 2}d")
    if window.before == window.after:
        return function(x, weight, bias, window.strides, window.before, window.dilations, group)

    return function(window.padded(x), weight, bias, window.strides, 0, window.dilations, group)


def max_pool(x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, **options: Any) -> Tensor:
    window = Window.over(x, **options)
    function = getattr(F, f"max_pool{x.ndim - 2}d")

    padded = window.padded(x, -torch.inf)
    pooled = function(padded, window.kernel, window.strides, 0, window.dilations, bool(ceil_mode))

    return window.trimmed(pooled, x) if ceil_mode else pooled


def average_pool(x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **options: Any) -> Tensor:
    window = Window.over(x, **options)
    if max(window.dilations) > 1:
        raise NotImplementedError("dilated average pooling is not supported")

    def pool(values: Tensor) -> Tensor:
        function = getattr(F, f"avg_pool{x.ndim - 2}d")
        pooled = function(window.padded(values), window.kernel, window.strides, 0, bool(ceil_mode))
        return window.trimmed(pooled, x) if ceil_mode else pooled

    return pool(x) if count_include_pad else pool(x) / pool(torch.ones(1, 1, *x.shape[2:]))


def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True)


def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Integers | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    """One axis at a time, each by a matrix of the weight of every old pixel in every new one."""
    if keep_aspect_ratio_policy != "stretch":
        raise NotImplementedError("Resize that keeps the aspect ratio is not supported")

    for index, axis in enumerate(axes or range(x.ndim)):
        old = x.shape[axis]
        if scales is not None and scales.numel():
            scale = float(scales[index])
            new = math.floor(scales[index] * old)
        else:
            new = integers(sizes)[index]
            scale = new / old
        if scale == 1:
            continue

        centres = _centres(old, new, scale, coordinate_transformation_mode)
        if mode == "nearest":
            x = x.index_select(axis, _NEAREST[nearest_mode](centres).long().clamp(0, old - 1))
        else:
            sharpness = min(scale, 1) if antialias else 1
            weights = _weights(centres, old, sharpness, mode, cubic_coeff_a, bool(exclude_outside))
            x = (x.movedim(axis, -1) @ weights.T).movedim(-1, axis)

    return x


def early_resize(x: Tensor, scales: Tensor | Sequence[float], *, mode: str = "nearest") -> Tensor:
    """Upsample, and the Resize of opset 10, which have no options for where the pixels lie."""
    for axis, scale in enumerate(torch.as_tensor(scales).split(1)):
        rounding = "floor" if scale >= 1 else "ceil"
        options: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        x = resize(x, None, scale, axes=[axis], mode=mode, **options)

    return x


def _centres(old: int, new: int, scale: float, mode: str) -> Tensor:
    """Where each new pixel lies among the old ones."""
    pixels = torch.arange(new, dtype=torch.float32)
    if mode == "asymmetric":
        return pixels / scale
    if mode == "align_corners":
        return pixels * (old - 1) / max(new - 1, 1)
    if mode == "pytorch_half_pixel" and new == 1:
        return pixels
    if mode in ("half_pixel", "pytorch_half_pixel"):
        return (pixels + 0.5) / scale - 0.5

    raise NotImplementedError(f"Resize by {mode} is not supported")


def _weights(centres: Tensor, old: int, sharpness: float, mode: str, a: float, inside_only: bool) -> Tensor:
    """New × old. Pixels beyond the edge repeat the last one."""
    margin = 0 if inside_only else math.ceil(2 / sharpness) + 1
    pixels = torch.arange(-margin, old + margin)
    distance = (centres[:, None] - pixels).abs() * sharpness

    if mode == "linear":
        weights = (1 - distance).clamp_min(0)
    else:
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = a * (((distance - 5) * distance + 8) * distance - 4)
        weights = torch.where(distance <= 1, near, far) * (distance < 2)

    weights = weights / weights.sum(1, keepdim=True)
    return torch.zeros(len(centres), old).index_add(1, pixels.clamp(0, old - 1), weights)


_NEAREST: dict[str, Callable[[Tensor], Tensor]] = {
    "ceil": torch.ceil,
    "floor": torch.floor,
    "round_prefer_ceil": lambda centres: (centres + 0.5).floor(),
    "round_prefer_floor": lambda centres: (centres - 0.5).ceil(),
}

OPERATORS: dict[str, Callable[..., Any]] = {
    "AveragePool": average_pool,
    "Conv": conv,
    "GlobalAveragePool": global_average_pool,
    "GlobalMaxPool": global_max_pool,
    "MaxPool": max_pool,
    "Resize": resize,
}

BEFORE_OPSET_11: dict[str, Callable[..., Any]] = {"Resize": early_resize, "Upsample": early_resize}
