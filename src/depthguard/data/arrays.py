"""Arrays of pixels and labels, checked and brought to one form: float32 N×C×H×W in [0, 1]."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from depthguard.data.resizing import resize
from depthguard.errors import DepthguardError
from depthguard.models.preprocessing import Preprocessing
from depthguard.numerics.norms import from_levels

_LAYOUTS = "give float N×C×H×W in [0, 1], or uint8 N×H×W×C"
_SLACK = 1e-3  # undoing a normalisation leaves values such as −3e-8


def as_batch(images: Any, preprocessing: Preprocessing) -> Tensor:
    """The pixels that the model will see, on the device that they came from."""
    x = _as_tensor(images)
    given = f"{str(x.dtype).removeprefix('torch.')} images of shape {'×'.join(map(str, x.shape))}"
    if x.dtype != torch.uint8 and not x.is_floating_point():
        raise DepthguardError(f"cannot read {given}: {_LAYOUTS}")
    if x.dtype == torch.uint8 and x.ndim == 3 and x.shape[2] > 4:
        x = x[..., None]
    if x.ndim != 4 or 0 in x.shape[1:]:
        raise DepthguardError(f"wrong shape, {given}: {_LAYOUTS}, with a batch axis even for one image")
    if x.dtype == torch.uint8:
        x = x.permute(0, 3, 1, 2)
    channels = preprocessing.channels
    if x.shape[1] != channels and x.shape[1] > 4 >= min(x.shape[2:]):
        raise DepthguardError(f"the channel axis is in the wrong place in {given}: {_LAYOUTS}")
    if channels not in (None, x.shape[1]):
        raise DepthguardError(f"{given} have {x.shape[1]} channel(s): the model takes {channels}")
    x = from_levels(x.contiguous().float()) if x.dtype == torch.uint8 else _in_range(x.float().contiguous())
    if preprocessing.size is None or x.shape[2:] == preprocessing.size:
        return x
    if not preprocessing.resize_arrays:
        height, width = preprocessing.size
        raise DepthguardError(
            f"wrong size, {given}: the model takes {height}×{width} pixels; resize them, or set its size "
            "(--size) to have that done"
        )
    return resize(x, preprocessing)


def as_labels(labels: Any, n: int) -> Tensor:
    array = np.asarray(labels.detach().cpu() if torch.is_tensor(labels) else labels)
    if array.shape not in ((n,), (n, 1)):
        raise DepthguardError(f"labels of shape {array.shape} for {n} images: give one class index for each")
    if array.dtype.kind not in "iubf" or (array % 1 != 0).any() or (array < 0).any():
        raise DepthguardError("the labels are not class indices: give whole numbers from 0 up")
    return torch.from_numpy(array.reshape(n).astype(np.int64))


def to_uint8(x: Tensor) -> np.ndarray:
    """Float N×C×H×W to the N×H×W×C bytes of a file."""
    return x.detach().mul(255).round().to(torch.uint8).permute(0, 2, 3, 1).contiguous().cpu().numpy()


def _as_tensor(images: Any) -> Tensor:
    if torch.is_tensor(images):
        return images.detach()
    try:
        return torch.from_numpy(np.require(images, None, ["C", "W", "E"]))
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
