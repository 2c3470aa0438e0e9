"""Giving a runtime its images in the layout, the type and the batches that its input declares."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from depthguard.errors import DepthguardError

Dims = Sequence[int | None]  # None is a free axis

_MOST_COLOURS = 4
_TYPES = (torch.float32, torch.float16, torch.float64, torch.uint8)


@dataclass(frozen=True)
class Feed:
    """None stands for whatever the input leaves free."""

    dtype: torch.dtype
    axes: str  # such as "NCHW". In "NF" each image is flat, and "N1CHW" has a spare axis
    batch: int | None
    channels: int | None
    height: int | None
    width: int | None
    values: int | None = None  # of a flat image
    most_images: int | None = None  # different ones, in one run

    @classmethod
    def declared(cls, dims: Dims, type_name: str) -> Self:
        """``type_name`` is NumPy's."""
        dtype = getattr(torch, type_name, None)
        if dtype not in _TYPES:
            raise DepthguardError(
                f"the model's input is of type {type_name}: give a model that takes float or uint8 pixels"
            )

        axes = _axes(dims)
        unsaid: dict[str, int | None] = {"N": 1, "C": None if "F" in axes else 1, "H": None, "W": None}
        lengths = unsaid | dict(zip(axes, dims, strict=True))
        return cls(dtype, axes, lengths["N"], lengths["C"], lengths["H"], lengths["W"], lengths.get("F"))

    @property
    def size(self) -> tuple[int, int] | None:
        return None if self.height is None or self.width is None else (self.height, self.width)

    def batches(self, x: Tensor) -> list[Tensor]:
        """N×C×H×W images, split into runs. Copies of a run's last image fill a fixed batch."""
        self._check_shape(x)

        batches = []
        for part in x.split(self._images_in_a_run(len(x))):
            missing = (self.batch or len(part)) - len(part)
            batches.append(torch.cat([part, part[-1:].expand(missing, -1, -1, -1)]) if missing else part)

        return batches

    def laid_out(self, batch: Tensor) -> Tensor:
        """One run's images, as floats in the input's axes and range. Gradients pass through rounding."""
        if self.dtype == torch.uint8:
            levels = batch * 255
            batch = levels.detach().round().clamp(0, 255) + (levels - levels.detach())

        if "F" in self.axes:
            return batch.flatten(1)

        if self.axes.endswith("C"):
            batch = batch.permute(0, 2, 3, 1)
        if "1" in self.axes:
            batch = batch[:, None]
        if "C" not in self.axes:
            batch = batch[:, 0]

        return batch if "N" in self.axes else batch[0]

    def as_input(self, batch: Tensor) -> Tensor:
        return self.laid_out(batch).to(self.dtype).contiguous()

    def joined(self, outputs: Sequence[Tensor], n_images: int) -> Tensor:
        """One output of each run, as one float tensor with a row for each image."""
        kept = self._images_in_a_run(n_images)
        if len(outputs) == 1 and self.batch is None:
            return outputs[0].float()

        rows = []
        for number, output in enumerate(outputs):
            fed = self.batch or min(kept, n_images - number * kept)
            has_rows = output.shape[:1] == (fed,)  # a model that ends in squeeze() drops that axis
            rows.append(output[:kept] if has_rows else output[None])

        if len({part.shape[1:] for part in rows}) > 1:  # it is not an output for each image
            return torch.empty(0)

        return torch.cat(rows)[:n_images].float()

    def _images_in_a_run(self, n_images: int) -> int:
        return self.most_images or self.batch or n_images

    def _check_shape(self, x: Tensor) -> None:
        if self.values not in (None, x[0].numel()):
            raise DepthguardError(
                f"the model takes {self.values} values for each image, not {_written(x.shape[1:])}: "
                "give the images' height and width with --size (size=)"
            )

        declared = (self.channels, self.height, self.width)
        if any(length not in (None, given) for length, given in zip(declared, x.shape[1:], strict=True)):
            raise DepthguardError(
                f"the model takes images of shape {_written(declared)}, not {_written(x.shape[1:])}: "
                "give it such images, and leave out --size (size=)"
            )


def _axes(dims: Dims) -> str:
    """The channels are on the shorter of the two axes that could hold them."""
    if len(dims) == 2:
        return "NF"
    if len(dims) == 5 and dims[1] == 1:  # Triton puts a batch axis before the one that the model has
        return "N1" + _axes([dims[0], *dims[2:]])[1:]
    if len(dims) == 4:
        return "NHWC" if _ends_in_channels(*dims[1:]) else "NCHW"

    if len(dims) != 3:
        raise DepthguardError(
            f"the model's input has the shape {_written(dims)}, which is not that of images: "
            "give a model that takes N×C×H×W or N×H×W×C"
        )

    if _ends_in_channels(*dims) and (dims[2] or math.inf) <= _MOST_COLOURS:
        return "HWC"

    return "NHW" if dims[0] is None else "CHW"


def _ends_in_channels(first: int | None, middle: int | None, last: int | None) -> bool:
    if last is None:
        return False
    if first is None:
        return middle is None or last <= _MOST_COLOURS

    return last < first and (last != middle or last <= _MOST_COLOURS)


def _written(dims: Dims) -> str:
    return "×".join("?" if length is None else str(length) for length in dims)
