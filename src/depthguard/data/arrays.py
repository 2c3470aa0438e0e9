"""Arrays of pixels and labels, checked and brought to one form: float32 N×C×H×W in [0, 1]."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from depthguard.data.resizing import resize
from depthguard.errors import DepthguardError
from depthguard.models.preprocessing import Preprocessing, Shape
from depthguard.numerics.norms import from_levels

_LAYOUTS = "give float N×C×H×W in [0, 1], or uint8 N×H×W×C"
_SLACK = 1e-3  # undoing a normalisation leaves values such as −3e-8


def as_batch(images: Any, preprocessing: Preprocessing) -> Tensor:
    """The pixels that the model will see, on the device that they came from."""
    x = _as_tensor(images)
    shape = check_layout(x.shape, x.dtype, preprocessing)
    if x.dtype == torch.uint8:
        x = from_levels((x[:, None] if x.ndim == 3 else x.permute(0, 3, 1, 2)).contiguous().float())
    else:
        x = _in_range(x.float().contiguous())
    return x if x.shape[1:] == shape else resize(x, preprocessing)


def check_layout(shape: Sequence[int], dtype: torch.dtype | np.dtype, preprocessing: Preprocessing) -> Shape:
    """The shape that ``as_batch`` gives each image of such an array. Pixel values are not needed."""
    kind = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
    given = f"{kind} images of shape {'×'.join(map(str, shape))}"
    if kind != "uint8" and "float" not in kind:
        raise DepthguardError(f"cannot read {given}: {_LAYOUTS}")
    if kind == "uint8" and len(shape) == 3 and shape[2] > 4:
        shape = (*shape, 1)
    if len(shape) != 4 or 0 in shape[1:]:
        raise DepthguardError(f"wrong shape, {given}: {_LAYOUTS}, with a batch axis even for one image")
    channels, height, width = (shape[3], shape[1], shape[2]) if kind == "uint8" else shape[1:]
    if channels != preprocessing.channels and channels > 4 >= min(height, width):
        raise DepthguardError(f"the channel axis is in the wrong place in {given}: {_LAYOUTS}")
    if preprocessing.channels not in (None, channels):
        raise DepthguardError(f"{given} have {channels} channel(s): the model takes {preprocessing.channels}")
    size = preprocessing.size or (height, width)
    if size != (height, width) and not preprocessing.resize_arrays:
        raise DepthguardError(
            f"wrong size, {given}: the model takes {size[0]}×{size[1]} pixels; resize them, or set its size "
            "(--size) to have that done"
        )
    return (channels, *size)


def as_labels(labels: Any, n: int) -> Tensor:
    array = np.asarray(labels.detach().cpu() if torch.is_tensor(labels) else labels)
    if array.shape not in ((n,), (n, 1)):
        raise DepthguardError(f"labels of shape {array.shape} for {n} images: give one class index for each")
    if (
        array.dtype.kind not in "iubf"
        or not ((array >= 0) & (array < 2**31) & (array == array.round())).all()
    ):
        raise DepthguardError("the labels are not class indices: give whole numbers from 0 up")
    return torch.from_numpy(array.reshape(n).astype(np.int64))


def to_uint8(x: Tensor) -> np.ndarray:
    """Float N×C×H×W to the N×H×W×C bytes of a file."""
    return x.detach().mul(255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous().cpu().numpy()


def _as_tensor(images: Any) -> Tensor:
    if torch.is_tensor(images):
        return images.detach()
    try:
        array = np.asarray(images)
        if min(array.strides, default=0) < 0:  # NumPy calls one reversed row contiguous, and torch refuses it
            array = array.copy()
        return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    except (TypeError, ValueError) as error:
        raise DepthguardError(f"cannot read a {type(images).__name__} as images: {_LAYOUTS}") from error


def _in_range(x: Tensor) -> Tensor:
    low, high = map(float, x.aminmax()) if len(x) else (0.0, 0.0)
    if not np.isfinite([low, high]).all():
        raise DepthguardError("the images hold NaN or infinite values: remove or repair those images")
    if low < -_SLACK or high > 1 + _SLACK:
        fix = (
            "divide 0–255 values by 255, or pass uint8"
            if low >= 0
            else "pass them before normalisation, and give mean and std with the model"
        )
        raise DepthguardError(
            f"float images must lie in [0, 1] but range from {low:.3g} to {high:.3g}: {fix}"
        )
    return x.clamp(0, 1)
