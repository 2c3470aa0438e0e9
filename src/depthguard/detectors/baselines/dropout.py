"""A fixed ensemble of thinned networks: dropout whose masks depend on a key, not on the image or call.

Hooks apply the masks, so the model stays in evaluation mode and its batch norms are not disturbed.
"""

import threading
from collections import Counter
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from depthguard.models.classifier import Classifier
from depthguard.models.layers import first_tensor
from depthguard.models.transformers_4 import layer_named
from depthguard.numerics.noise import Noise

_WHOLE_CHANNELS = nn.Dropout1d | nn.Dropout2d | nn.Dropout3d
DROPOUTS = nn.Dropout | _WHOLE_CHANNELS


@dataclass
class Thinning:
    rates: dict[str, float]  # the share of each layer's output that is dropped
    key: int

    def __call__(self, classifier: Classifier, x: Tensor, passes: range) -> Tensor:
        """passes × N × classes logits, from one call of the model."""
        thread = threading.get_ident()
        calls = Counter[str]()

        def hook(name: str, module: nn.Module, inputs: Any, output: Any) -> Any:
            if threading.get_ident() != thread:  # the model's owner may be running it too
                return None

            calls[name] += 1  # a reused module drops other values each time
            whole_channels = isinstance(module, _WHOLE_CHANNELS)
            return _with_first_tensor(output, partial(drop, name, whole_channels))

        def drop(name: str, whole_channels: bool, value: Tensor) -> Tensor:
            if len(value) != len(passes) * len(x):
                return value

            shape = tuple(value.shape[1:])
            if whole_channels:
                shape = (shape[0],) + (1,) * (len(shape) - 1)
            masks = [self.mask(name, calls[name], shape, index, value.device) for index in passes]

            # In the value's own memory layout, without which the product is several times slower.
            kept = torch.empty_like(value[: len(passes)]).copy_(torch.stack(masks))
            scale = kept / (1 - self.rates[name])

            by_pass = value.unflatten(0, (len(passes), len(x)))
            return (by_pass * scale[:, None]).flatten(0, 1)

        classifier.profile(x.shape[1:])  # its trial run must not meet the hooks

        with classifier.in_use(), ExitStack() as undo:
            for name in self.rates:
                layer = layer_named(classifier.model, name)
                undo.enter_context(layer.register_forward_hook(partial(hook, name)))
            logits = classifier(x.repeat(len(passes), 1, 1, 1))

        return logits.unflatten(0, (len(passes), len(x)))

    def mask(self, name: str, call: int, shape: tuple[int, ...], index: int, device: torch.device) -> Tensor:
        """Which values pass number ``index`` keeps."""
        which = (name, call, shape, index, device)
        if which not in self._masks:
            noise = Noise(torch.tensor([index], device=device))
            draws = noise.uniform(shape, self.key, name, call)
            self._masks[which] = draws[0] >= self.rates[name]

        return self._masks[which]

    @cached_property
    def _masks(self) -> dict[tuple[object, ...], Tensor]:
        return {}


def _with_first_tensor(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """``output``, with the tensor that a tap would read replaced."""
    if torch.is_tensor(output):
        return change(output)

    items = dict(output) if isinstance(output, MutableMapping) else dict(enumerate(output))
    key = next(key for key, item in items.items() if first_tensor(item) is not None)
    items[key] = _with_first_tensor(items[key], change)

    if isinstance(output, MutableMapping):
        output[key] = items[key]
        return output

    rebuild = getattr(type(output), "_make", type(output))  # a named tuple is built by `_make`
    return rebuild(items.values())
