"""A model's layers: listing them, choosing among them, and reading their outputs."""

import difflib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from depthguard.errors import DepthguardError

# Reduces a layer's output. It runs inside the hook, before an in-place operation can overwrite that
# output, so it must return new tensors: `torch.clone` keeps the output as it is.
Tap = Callable[[Tensor], Any]


@dataclass(frozen=True)
class Layer:
    name: str
    kind: str
    shape: tuple[int, ...]  # of one image's output
    has_weights: bool
    # Layers that return the very same values, such as a stage and its last block, share this number.
    output: int


@contextmanager
def tapping(model: nn.Module, taps: Mapping[str, Tap]) -> Iterator[dict[str, Any]]:
    """Collect what each tap makes of its layer's output. A reused module gives its last output."""
    found: dict[str, Any] = {}
    thread = threading.get_ident()

    def hook(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        # The model's owner may be running it in another thread.
        if threading.get_ident() == thread and (value := first_tensor(output)) is not None:
            found[name] = taps[name](value.float())

    with ExitStack() as undo:
        for name in taps:
            undo.enter_context(model.get_submodule(name).register_forward_hook(partial(hook, name)))
        yield found


def tensors_in(output: Any) -> Iterator[Tensor]:
    """The float tensors in whatever a module returns, in order."""
    if isinstance(output, Mapping | list | tuple):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from tensors_in(item)
    elif torch.is_tensor(output) and output.is_floating_point():
        yield output


def first_tensor(output: Any) -> Tensor | None:
    return next(tensors_in(output), None)


def trace(model: nn.Module, forward: Callable[[int], Any]) -> tuple[Layer, ...]:
    """The modules that give one row for each image, as they finish. ``forward(n)`` runs n images."""
    modules = {n: m for n, m in model.named_modules() if n and not isinstance(m, torch.jit.ScriptModule)}
    runs: list[dict[str, Tensor]] = []

    def keep(name: str, value: Tensor) -> None:
        runs[-1].pop(name, None)
        runs[-1][name] = value.clone()

    for n in (1, 2):
        runs.append({})
        with tapping(model, {name: partial(keep, name) for name in modules}):
            forward(n)
    one, two = runs
    layers, previous, output = [], None, 0
    for name, value in one.items():
        if value.ndim < 2 or len(value) != 1 or name not in two or two[name].shape != (2, *value.shape[1:]):
            continue
        output += previous is None or not torch.equal(value.flatten(), previous.flatten())
        previous, module = value, modules[name]
        has_weights = next(module.parameters(recurse=False), None) is not None
        layers.append(Layer(name, type(module).__name__, tuple(value.shape[1:]), has_weights, output))
    return tuple(layers)


def named(layers: Sequence[Layer], names: Sequence[str]) -> list[Layer]:
    known = {layer.name: layer for layer in _require(layers)}
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name, known, 3) or list(known)[-3:]
            raise DepthguardError(
                f"unknown layer {name!r}, or one that never runs: try {', '.join(near)}; "
                "`depthguard inspect --model ...` lists them all"
            )
    return [known[name] for name in names]


def last_layers(layers: Sequence[Layer], count: int = 11) -> list[Layer]:
    """HAMPER's choice: the last layers that have weights, pool, or are a top-level part of the model."""
    chosen = [x for x in _require(layers) if x.has_weights or "Pool" in x.kind or "." not in x.name]
    return _distinct(chosen or layers)[-count:]


def blocks(layers: Sequence[Layer], count: int = 8) -> list[Layer]:
    """Outputs of the model's main parts, such as residual blocks, spread evenly from input to output."""
    names = [layer.name for layer in _require(layers)]
    leaves = [x for x in layers if x.has_weights]

    def is_small(name: str) -> bool:
        return sum(leaf.name.startswith(name + ".") for leaf in leaves) <= max(len(leaves) // 6, 1)

    small = set(filter(is_small, names))
    outermost = [
        x for x in layers if x.name in small and not any(x.name.startswith(name + ".") for name in small)
    ]
    parts = _distinct(outermost)
    # An activation or a dropout on its own says little that the part before it does not.
    weighted = {x.name for x in parts for leaf in leaves if f"{leaf.name}.".startswith(f"{x.name}.")}
    hidden = parts[:-1]  # the last one is the logits
    parts = parts[:1] + [b for a, b in pairwise(hidden) if b.name in weighted or b.shape != a.shape]
    picks = torch.linspace(len(parts) - 1, 0, min(count, len(parts))).round().long().flip(0)
    return [parts[i] for i in picks]


def last_hidden(layers: Sequence[Layer]) -> Layer:
    """The output that comes just before the logits."""
    return _distinct(_require(layers))[-2:][0]


def channels_first(output: Tensor) -> Tensor:
    """Any layer's output as N × channels × positions.

    Token sequences keep their channels last, and so do the square grids of Swin and its kin.
    """
    if output.ndim == 3 or (output.ndim == 4 and output.shape[1] == output.shape[2] != output.shape[3]):
        return output.flatten(1, -2).transpose(1, 2)
    return output.flatten(2) if output.ndim > 3 else output[:, :, None]


def _distinct(layers: Sequence[Layer]) -> list[Layer]:
    """One name for each output: the least nested, and of those the first."""
    best: dict[int, Layer] = {}
    for layer in layers:
        if layer.output not in best or layer.name.count(".") < best[layer.output].name.count("."):
            best[layer.output] = layer
    return list(best.values())


def _require(layers: Sequence[Layer]) -> Sequence[Layer]:
    if not layers:
        raise DepthguardError(
            "the model's layers cannot be read (it is scripted, traced or exported, or has no submodules): "
            "pass the original nn.Module, or use a detector that can do without, such as fusion or attackdist"
        )
    return layers
