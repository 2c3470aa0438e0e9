"""What computes a model's outputs: a torch module, or a ``Runtime`` that stands for a model outside torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from depthguard.errors import DepthguardError
from depthguard.models.function_models import FunctionModel
from depthguard.models.gradients import no_gradients, refusing_gradients
from depthguard.models.layers import Tap, tapping
from depthguard.models.runtime import Runtime

if TYPE_CHECKING:
    from depthguard.models.classifier import Classifier
    from depthguard.models.profiling import Profile


@dataclass(frozen=True)
class Source:
    """How to build the model again: the ``--model`` and ``--weights`` that made it."""

    name: str
    weights: str | None = None


class _InTorch(Runtime):
    """The traits of any ordinary module."""

    why_no_gradients = None


_IN_TORCH = _InTorch()


@dataclass(frozen=True, eq=False)
class Backend:
    module: nn.Module
    source: Source | None = None
    stand_in: "Classifier | None" = None  # gives attacks their gradients, if the module has none
    in_bfloat16: bool = False  # for training attacks, and never for a verdict

    # What dry runs have shown.
    profiles: "dict[Any, Profile]" = field(default_factory=dict)
    has_gradients: dict[torch.Size, bool] = field(default_factory=dict)

    @property
    def traits(self) -> Runtime:
        return self.module if isinstance(self.module, Runtime) else _IN_TORCH

    @property
    def device(self) -> torch.device:
        return self._first_weight().device

    @property
    def devices(self) -> dict[nn.Module, torch.device]:
        """Of each module that a run may use."""
        return {self.module: self.device} | (self.stand_in.backend.devices if self.stand_in else {})

    @property
    def dtype(self) -> torch.dtype:
        """Of the input: that of the first layer, which a float32 temperature beside it does not change."""
        layers = (part for part in self.module.modules() if isinstance(part, nn.Conv2d | nn.Linear))
        weight = next((layer.weight for layer in layers if layer.weight.is_floating_point()), None)

        return (self._first_weight() if weight is None else weight).dtype

    @property
    def is_coarse(self) -> bool:
        """Whether the model works in 16 bits or fewer, so that rounding moves its logits far more."""
        return self.traits.is_coarse or self.dtype.itemsize <= 2

    @property
    def channels(self) -> int | None:
        """What the model says of its input, or else what its first convolution takes."""
        convolutions = (part.in_channels for part in self.module.modules() if isinstance(part, nn.Conv2d))

        return self.traits.channels or next(convolutions, None)

    def run(
        self, inputs: Tensor, taps: Mapping[str, Tap], shapes: Mapping[str, tuple[int, ...]]
    ) -> tuple[Any, dict[str, Any]]:
        """What the model returns, and what each tap makes of its layer. ``shapes`` is as for ``tapping``."""
        if inputs.requires_grad and self.traits.why_no_gradients:
            raise no_gradients(self.traits.why_no_gradients)

        # A dry run took this shape, so what the model can refuse now is the gradient.
        with refusing_gradients(inputs.requires_grad):
            if isinstance(self.module, Runtime):
                returned, layers = self.module.read(inputs, taps.keys())
                tapped = {name: taps[name](output) for name, output in layers.items()}
            else:
                # Torch's cache of the casts would outlast a step of training, as ``borrow`` holds it open.
                precision = torch.autocast(
                    inputs.device.type, torch.bfloat16, self.in_bfloat16, cache_enabled=False
                )
                with precision, tapping(self.module, taps, shapes) as tapped:
                    returned = self.module(inputs)

        if skipped := taps.keys() - tapped.keys():
            raise DepthguardError(
                f"layer {min(skipped)!r} did not run: choose layers that every image passes"
            )

        return returned, tapped

    def _first_weight(self) -> Tensor:
        tensors = chain(self.module.parameters(), self.module.buffers())

        return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))


def as_module(model: Any, channels_last: Any) -> nn.Module:
    if not isinstance(channels_last, bool | np.bool_ | None):
        raise DepthguardError(f"channels_last={channels_last!r}: give True or False")

    if isinstance(model, nn.Module):
        if channels_last:
            raise DepthguardError("a torch.nn.Module always gets N×C×H×W: leave out channels_last")
        return _unwrap(model)

    if not is_function(model):
        raise DepthguardError(
            f"the model is a {type(model).__name__}: give a torch.nn.Module or a function, "
            "or name a file or an address to load_classifier"
        )

    return FunctionModel(model, None if channels_last is None else bool(channels_last))


def is_function(model: Any) -> bool:
    """A class or a Classifier can be called too, but is a mistake."""
    return callable(model) and not isinstance(model, type) and not hasattr(model, "preprocessing")


def _unwrap(model: nn.Module) -> nn.Module:
    """Hooks do not fire inside ``torch.compile``, and fire in other threads under ``DataParallel``."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrap(model.module)
    if "_orig_mod" in model._modules:
        return _unwrap(model.get_submodule("_orig_mod"))

    return model
