"""A dry run of a model on random images, to learn its classes, its layers and how to batch for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from depthguard.errors import DepthguardError, first_line
from depthguard.models.gradients import is_out_of_memory
from depthguard.models.layers import Layer, trace
from depthguard.models.outputs import check_kind, choose, class_count, find_candidates
from depthguard.models.preprocessing import Shape
from depthguard.models.runtime import Runtime
from depthguard.numerics.allocator import keep_freed_memory
from depthguard.numerics.noise import generator

if TYPE_CHECKING:
    from depthguard.models.classifier import Classifier

# Images in [0, 1] to whatever the model returns. A second argument, if given, is the memory format.
Forward = Callable[..., Any]

_SMALLEST_BATCH = 4
_ROUNDING = 1e-4  # of the largest logit
_SQUASHING = ("Softmax", "Sigmoid")


@dataclass(frozen=True)
class Profile:
    """What a dry run shows about the model at one input shape."""

    n_classes: int
    layers: tuple[Layer, ...]
    memory_format: torch.memory_format
    batch_size: int
    output: str | None  # the name of the logits, if the model returns other tensors like them
    chosen: str  # the name of the logits, even if they have no rival
    runs_alone: bool  # each image is run by itself, since its answer would depend on the rest of its batch
    masked: tuple[int, ...]  # the classes whose logit is always −∞

    @cached_property
    def last_shapes(self) -> dict[str, tuple[int, ...]]:
        """For each layer that runs at several sizes, the shape of one image's last output."""
        return {layer.name: layer.shape for layer in self.layers if layer.has_other_shapes}


def measure_profile(classifier: "Classifier", shape: Shape) -> Profile:
    model = classifier.model
    outputs = classifier.outputs
    n_names = len(outputs.classes or ())

    def forward(x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
        return model(classifier.inputs(x, memory_format))

    classifier.preprocessing.check_normalisation(channels=shape[0])
    keep_freed_memory()

    x = torch.rand(4, *shape, generator=generator("trial")).to(classifier.device)
    candidates = find_candidates(_first_run(forward, x), len(x), outputs.name, features=outputs.features)

    chosen = choose(candidates, n_names, outputs.probabilities)

    def chosen_output(images: Tensor) -> Tensor:
        return find_candidates(forward(images), len(images), outputs.name, features=outputs.features)[chosen]

    if not outputs.features:
        check_kind(chosen_output, x, candidates[chosen], outputs.probabilities)
    runs_alone = _depends_on_batch(chosen_output, x, candidates[chosen])

    if isinstance(model, Runtime):
        layers = model.layers(x, chosen)
    else:
        layers = trace(model, lambda n_images: forward(x[:n_images]))
    if outputs.probabilities and layers and layers[-1].kind in _SQUASHING:
        layers = layers[:-1]  # detectors take the last layer for the logits

    n_classes = class_count(candidates[chosen])
    if n_names not in (0, n_classes):
        raise DepthguardError(f"{n_names} class names for {n_classes} outputs: give one for each")

    return Profile(
        n_classes=n_classes,
        layers=layers,
        memory_format=_quickest_format(forward, x),
        batch_size=_batch_size(model, layers, x),
        output=chosen if len(candidates) > 1 else outputs.name,
        chosen=chosen,
        runs_alone=runs_alone,
        masked=tuple(candidates[chosen].isneginf().all(0).nonzero()[:, 0].tolist()),
    )


def _first_run(forward: Forward, x: Tensor) -> Any:
    try:
        return forward(x)
    except DepthguardError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise DepthguardError(
            f"the model fails on images of shape {'×'.join(map(str, x.shape[1:]))} ({first_line(error)}): "
            "check their channel count and size"
        ) from error


def _depends_on_batch(forward: Callable[[Tensor], Tensor], x: Tensor, outputs: Tensor) -> bool:
    """As under batch norm without running statistics. One sender could then change another's verdict."""
    others = x.clone()
    others[1], others[2] = 1, x[2] / 4
    tolerance = _ROUNDING * float(outputs.nan_to_num(0, 0, 0).abs().max())

    def changes(images: Tensor) -> bool:
        return not torch.allclose(forward(images)[[0, 3]], outputs[[0, 3]], 0, tolerance, equal_nan=True)

    if not changes(others) or changes(x):  # the second is a model that is random
        return False

    try:
        forward(x[:1])
    except Exception as error:
        raise DepthguardError(
            f"the model's answer depends on its batch, and it cannot take one image "
            f"({first_line(error)[:120]}): give its batch norm running statistics"
        ) from error

    return True


def _quickest_format(forward: Forward, x: Tensor) -> torch.memory_format:
    """Convolutions on the CPU prefer channels last, but a model that calls ``view`` may refuse it."""
    if not x.is_cpu:
        return torch.contiguous_format

    try:
        forward(x, torch.channels_last)
    except RuntimeError:
        return torch.contiguous_format

    return torch.channels_last


def _batch_size(model: nn.Module, layers: tuple[Layer, ...], x: Tensor) -> int:
    """On the CPU, batches whose widest activation outgrows the cache are slower, not quicker.

    But each batch reads all the weights. Where those outgrow the cache too, a larger batch shares that cost.
    """
    guess = 16 * math.prod(x.shape[2:])  # for a model whose layers cannot be read
    widest = max((math.prod(layer.shape) for layer in layers), default=guess)
    n_weights = sum(weight.numel() for weight in model.parameters())

    most_activations = min(max(n_weights, 2**20), 2**22) if x.is_cpu else 2**25
    largest_batch = 512 if x.is_cpu else 1024

    return min(max(most_activations // widest, _SMALLEST_BATCH), largest_batch)
