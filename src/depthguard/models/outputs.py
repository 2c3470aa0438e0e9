"""Finding the logits in whatever a model returns."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from depthguard.errors import DepthguardError

_LEAST_PROBABILITY = 1e-18  # the second derivative of its logarithm still fits in float32
_LEAST_BINARY_PROBABILITY = 1e-7  # one less this is still under 1 in float32


class SeveralOutputs(DepthguardError):
    def __init__(self, message: str, names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.names = names


@dataclass(frozen=True)
class Outputs:
    """How to read what a model returns. Where a field is None, a dry run decides."""

    name: str | None = None  # a position, key or attribute; dots lead into nested ones
    probabilities: bool | None = None
    features: bool = False  # the model is a backbone, and has no logits
    classes: tuple[str, ...] | None = None  # their names


def find_candidates(
    returned: Any, n_images: int, name: str | None = None, *, features: bool = False
) -> dict[str, Tensor]:
    """The float32 N×k tensors that could be logits, by name. What is called ``logits`` has no rival.

    With ``features``, it is the first tensor, pooled.
    """
    path = [] if name is None else name.split(".")
    part = _select(returned, path)
    if _member(part, "logits") is not None:
        path = [*path, "logits"]
        part = _member(part, "logits")

    tensors = dict(_named_tensors(part, path))
    if features:
        tensors = {key: pooled(tensor) for key, tensor in islice(tensors.items(), 1)}

    candidates = {}
    with_spare_axes = {}  # such as N×1×1×k
    for key, tensor in tensors.items():
        # A model that ends in squeeze() drops the batch axis of a single image.
        is_squeezed = n_images == 1 and tensor.ndim < 2
        has_rows = tensor.shape[:1] == (n_images,) or is_squeezed
        if has_rows and math.prod(tensor.shape[2:]) == 1:
            candidates[key] = tensor.reshape(n_images, -1).float()
        elif has_rows and math.prod(tensor.shape[1:-1]) == 1:
            with_spare_axes[key] = tensor.reshape(n_images, -1).float()

    candidates = candidates or with_spare_axes
    if not candidates:
        shapes = [f"shape {tuple(tensor.shape)}" for tensor in tensors.values()]
        found = shapes[0] if shapes else "no float tensor"
        place = "" if name is None else f" as its output {name}"
        raise DepthguardError(
            f"the model returns {found}{place}, not logits: it must give an N×classes tensor"
        )

    return candidates


def pooled(features: Tensor) -> Tensor:
    """Of N×T×C tokens, the first and the mean of the rest. Of N×C×H×W maps, each channel's mean."""
    if features.ndim == 3 and features.shape[1] > 1:
        return torch.cat([features[:, 0], features[:, 1:].mean(1)], 1)

    return features.mean((2, 3)) if features.ndim == 4 else features


def choose(candidates: Mapping[str, Tensor], n_names: int, probabilities: bool | None) -> str:
    """The one candidate that suits the number of class names, if there are any, and the kind of output."""
    names = list(candidates)

    counted = [name for name in names if class_count(candidates[name]) == n_names]
    names = counted or names

    of_that_kind = [name for name in names if _sum_to_one(candidates[name]) == bool(probabilities)]
    names = of_that_kind or names

    if len(names) > 1:
        listed = ", ".join(f"{name} (N×{candidates[name].shape[1]})" for name in names)
        raise SeveralOutputs(
            f"the model's outputs {listed} could each be its logits: choose one with --output (output=)",
            names,
        )

    return names[0]


def class_count(outputs: Tensor) -> int:
    return max(outputs.shape[1], 2)


def as_logits(outputs: Tensor, probabilities: bool | None) -> Tensor:
    """One logit for each class. A binary head gives one value, for class 1 against class 0."""
    if outputs.shape[1] > 1:
        return outputs.clamp_min(_LEAST_PROBABILITY).log() if probabilities else outputs

    logit = outputs.logit(_LEAST_BINARY_PROBABILITY) if probabilities else outputs
    return torch.cat([-logit, logit], 1) / 2


def check_kind(
    forward: Callable[[Tensor], Tensor], x: Tensor, outputs: Tensor, probabilities: bool | None
) -> None:
    """Refuse outputs that are not what they are taken for. ``outputs`` is ``forward(x)``."""
    if probabilities is False:
        return

    is_binary = outputs.shape[1] == 1
    if probabilities:
        if not _in_unit_range(outputs):
            raise DepthguardError(
                "the model's outputs are not between 0 and 1: leave out --probabilities (probabilities=True)"
            )
        if not is_binary and not _sum_to_one(outputs):
            raise multi_label("its probabilities do not sum to 1")
        return

    ends_in_softmax = _sum_to_one(outputs)
    ends_in_sigmoid = not ends_in_softmax and _ends_in_sigmoid(forward, x, outputs)
    if ends_in_sigmoid and not is_binary:
        raise multi_label("it gives a probability for each class, and they do not sum to 1")
    if ends_in_softmax or ends_in_sigmoid:
        raise DepthguardError(
            "the model returns probabilities, not logits: remove its final softmax or sigmoid, "
            "or give --probabilities (probabilities=True)"
        )


def multi_label(evidence: str) -> DepthguardError:
    return DepthguardError(
        f"the model is multi-label ({evidence}), and depthguard guards one label for each image: give a "
        "single-label model, or --logits (probabilities=False) if its outputs are the logits of one"
    )


def _sum_to_one(outputs: Tensor) -> bool:
    if outputs.shape[1] == 1:
        return False

    return bool((outputs >= 0).all() and (outputs.sum(1) - 1).abs().max() < 1e-2)


def _in_unit_range(outputs: Tensor) -> bool:
    return bool(((outputs >= 0) & (outputs <= 1)).all())


def _ends_in_sigmoid(forward: Callable[[Tensor], Tensor], x: Tensor, outputs: Tensor) -> bool:
    """Small logits can lie in [0, 1] too, but only a sigmoid stays there whatever comes in."""
    if not _in_unit_range(outputs):
        return False

    extremes = forward(torch.cat([x, -x, x - 0.5]) * 1e3)
    extremes = extremes.nan_to_num(0.5)  # half precision may overflow
    if not _in_unit_range(extremes):
        return False

    if outputs.shape[1] == 1:
        return bool((extremes * (1 - extremes)).min() < 1e-3)

    # Layer norms keep a sigmoid from saturating, and no trained model has all its logits so close.
    return bool(outputs.max() > outputs.min())


def _select(returned: Any, path: list[str]) -> Any:
    part = returned
    for key in path:
        part = _member(part, key)
        if part is None:
            names = [name for name, _ in _named_tensors(returned, []) if name]
            advice = f"choose among {', '.join(names)}" if names else "leave out --output (output=)"
            raise DepthguardError(f"the model has no output {'.'.join(path)!r}: {advice}")

    return part


def _member(container: Any, key: str) -> Any:
    """The item or attribute of this name, or None."""
    if torch.is_tensor(container):
        return None

    items = _items(container)
    if key in items:
        return items[key]
    if key.isdecimal():
        return list(items.values())[int(key)] if int(key) < len(items) else None

    return getattr(container, key, None)


def _items(container: Any) -> dict[str, Any]:
    if isinstance(container, Mapping):
        return {str(key): item for key, item in container.items()}
    if isinstance(container, list | tuple):
        return {str(position): item for position, item in enumerate(container)}

    return {}


def _named_tensors(part: Any, path: list[str]) -> Iterator[tuple[str, Tensor]]:
    if torch.is_tensor(part) and part.is_floating_point():
        yield ".".join(path), part

    for position, (key, item) in enumerate(_items(part).items()):
        step = key if key and "." not in key else str(position)
        yield from _named_tensors(item, [*path, step])
