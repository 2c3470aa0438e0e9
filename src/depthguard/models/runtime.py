"""Models that run outside torch: an ONNX file, a plain function, an endpoint."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from depthguard.errors import DepthguardError
from depthguard.models.layers import Layer


class Runtime(nn.Module):
    """Takes normalised float32 N×C×H×W images, as a module does, and answers on their device."""

    takes_levels = False  # it is fed whole numbers from 0 to 255, so it does its own normalisation
    gives_logits = False  # its final softmax has been taken off, whatever the user says of its outputs
    is_coarse = False  # it computes in 16 bits or fewer
    channels: int | None = None  # what it says of its input, if anything
    size: tuple[int, int] | None = None
    values: int | None = None  # in each image, if it takes them flat
    why_no_gradients: str | None = "it runs outside torch"

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("anchor", torch.empty(0), persistent=False)  # gives it a device

    def forward(self, x: Tensor) -> Any:
        return self.read(x, ())[0]

    def read(self, x: Tensor, layers: Collection[str]) -> tuple[Any, dict[str, Tensor]]:
        """What the model returns, and the float outputs of these layers."""
        raise NotImplementedError

    def layers(self, x: Tensor, output: str) -> tuple[Layer, ...]:
        """Those that lead to this output, on images like ``x``."""
        return ()

    def converted(self, x: Tensor, output: str) -> "Runtime | None":
        """A copy in torch that gives this output and its layers, if there is one for images like ``x``."""
        return None

    def check_copy(self, x: Tensor, output: str) -> None:
        """Drop that copy, with a warning, if it answers otherwise on these images."""

    def get_submodule(self, target: str) -> nn.Module:
        raise DepthguardError(
            "the model runs outside torch, so its layers cannot be changed as dropout needs: "
            "use another detector, such as fusion"
        )
