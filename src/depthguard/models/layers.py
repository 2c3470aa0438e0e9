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
from depthguard.models.transformers_4 import hook_layer

# Reduces a layer's output. It runs inside the hook, before an in-place operation can overwrite that
# output, so it must return new tensors: `torch.clone` keeps the output as it is.
Tap = Callable[[Tensor], Any]


@dataclass(frozen=True)
class Layer:
    """A module whose output has one row for each image."""

    name: str
    kind: str
    shape: tuple[int, ...]  # of one image's output
    has_weights: bool
    # Layers that return the very same values, such as a stage and its last block, share this number.
    output: int
    has_other_shapes: bool = False  # it is called more than once, and ``shape`` is that of the last call


@contextmanager
def tapping(
    model: nn.Module, taps: Mapping[str, Tap], shapes: Mapping[str, tuple[int, ...]]
) -> Iterator[dict[str, Any]]:
    """Collect what each tap makes of its layer's output. A reused module gives its last output.

    The tap of a layer in ``shapes`` sees only the outputs that have that shape for each image.
    """
    tapped: dict[str, Any] = {}
    thread = threading.get_ident()

    def hook(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if threading.get_ident() != thread:  # the model's owner may be running it in another thread
            return

        value = first_tensor(output)
        if value is None or (name in shapes and value.shape[1:] != shapes[name]):
            return

        # After a cast that changes nothing, torch 2.7 cannot export a next layer that works in place.
        tapped[name] = taps[name](value if value.dtype == torch.float32 else value.float())

    with ExitStack() as undo:
        for name in taps:
            undo.enter_context(hook_layer(model, name, partial(hook, name)))
        yield tapped


def tensors_in(output: Any) -> Iterator[Tensor]:
    """The float tensors in whatever a module returns, in order."""
    if isinstance(output, Mapping):
        output = list(output.values())

    if isinstance(output, list | tuple):
        for item in output:
            yield from tensors_in(item)
    elif torch.is_tensor(output) and output.is_floating_point():
        yield output


def first_tensor(output: Any) -> Tensor | None:
    return next(tensors_in(output), None)


def trace(model: nn.Module, forward: Callable[[int], Any]) -> tuple[Layer, ...]:
    """The modules that give one row for each image, as they finish. ``forward(n)`` runs n images."""
    for_one, shapes = _outputs_in_order(model, partial(forward, 1))
    for_two, _ = _outputs_in_order(model, partial(forward, 2))

    layers = []
    previous = None
    output_number = 0
    for name, value in for_one.items():
        has_one_row = value.ndim >= 2 and len(value) == 1
        has_two_rows = name in for_two and for_two[name].shape == (2, *value.shape[1:])
        if not has_one_row or not has_two_rows:
            continue

        if previous is None or not torch.equal(value.flatten(), previous.flatten()):
            output_number += 1
        previous = value

        module = model.get_submodule(name)
        has_weights = next(module.parameters(recurse=False), None) is not None
        layer = Layer(
            name,
            kind=type(module).__name__,
            shape=tuple(value.shape[1:]),
            has_weights=has_weights,
            output=output_number,
            has_other_shapes=len(shapes[name]) > 1,
        )
        layers.append(layer)

    return tuple(layers)


def _outputs_in_order(
    model: nn.Module, forward: Callable[[], Any]
) -> tuple[dict[str, Tensor], dict[str, set[torch.Size]]]:
    """Each submodule's last output, in the order of those last calls, and the shapes of all its outputs."""
    outputs: dict[str, Tensor] = {}
    shapes: dict[str, set[torch.Size]] = {}

    def keep(name: str, value: Tensor) -> None:
        outputs.pop(name, None)
        outputs[name] = value.clone()
        shapes.setdefault(name, set()).add(value.shape)

    taps = {}
    for name, module in model.named_modules():
        if name and not isinstance(module, torch.jit.ScriptModule):
            taps[name] = partial(keep, name)

    with tapping(model, taps, {}):
        forward()

    return outputs, shapes


def named(layers: Sequence[Layer], names: Sequence[str]) -> list[Layer]:
    """The layers that a user chose by name."""
    _require_layers(layers)
    by_name = {layer.name: layer for layer in layers}

    for name in names:
        if name not in by_name:
            suggestions = difflib.get_close_matches(name, by_name, 3) or list(by_name)[-3:]
            raise DepthguardError(
                f"unknown layer {name!r}, or one that never runs: try {', '.join(suggestions)}; "
                "`depthguard inspect --model ...` lists them all"
            )

    return [by_name[name] for name in names]


def last_layers(layers: Sequence[Layer], count: int = 11) -> list[Layer]:
    """HAMPER's choice: the last layers that have weights, pool, or are a top-level part of the model."""
    _require_layers(layers)
    chosen = [layer for layer in layers if layer.has_weights or "Pool" in layer.kind or "." not in layer.name]

    return _distinct(chosen or layers)[-count:]


def blocks(layers: Sequence[Layer], count: int = 8) -> list[Layer]:
    """Outputs of the model's main parts, such as residual blocks, spread evenly from input to output."""
    _require_layers(layers)
    weighted = [layer for layer in layers if layer.has_weights]
    parts = _main_parts(layers, weighted)

    # An activation or a dropout on its own says little that the part before it does not.
    informative = parts[:1]
    for previous, part in pairwise(parts[:-1]):  # the last one is the logits
        holds_weights = part.has_weights or any(_is_inside(layer, part) for layer in weighted)
        if holds_weights or part.shape != previous.shape:
            informative.append(part)

    # Counted from the end, so that the last is always among them.
    positions = torch.linspace(len(informative) - 1, 0, min(count, len(informative)))
    return [informative[index] for index in positions.round().long().flip(0)]


def _main_parts(layers: Sequence[Layer], weighted: Sequence[Layer]) -> list[Layer]:
    """The outermost layers that each hold at most a sixth of the layers with weights."""
    most_inside = max(len(weighted) // 6, 1)
    small = []
    for layer in layers:
        if sum(_is_inside(other, layer) for other in weighted) <= most_inside:
            small.append(layer)

    outermost = []
    for layer in small:
        if not any(_is_inside(layer, other) for other in small):
            outermost.append(layer)

    return _distinct(outermost)


def _is_inside(inner: Layer, outer: Layer) -> bool:
    return inner.name.startswith(outer.name + ".")


def last_hidden(layers: Sequence[Layer]) -> Layer:
    """The output that comes just before the logits, or the logits if there is none."""
    _require_layers(layers)
    return _distinct(layers)[-2:][0]


def channels_first(output: Tensor) -> Tensor:
    """Any layer's output as N × channels × positions.

    Token sequences keep their channels last, and so do the square grids of Swin and its kin.
    """
    is_square_grid = output.ndim == 4 and output.shape[1] == output.shape[2] != output.shape[3]
    if output.ndim == 3 or is_square_grid:
        return output.flatten(1, -2).transpose(1, 2)

    return output.flatten(2) if output.ndim > 3 else output[:, :, None]


def _distinct(layers: Sequence[Layer]) -> list[Layer]:
    """One name for each output: the least nested, and of those the first."""
    by_output: dict[int, Layer] = {}
    for layer in layers:
        best = by_output.setdefault(layer.output, layer)
        if layer.name.count(".") < best.name.count("."):
            by_output[layer.output] = layer

    return list(by_output.values())


def _require_layers(layers: Sequence[Layer]) -> None:
    if not layers:
        raise DepthguardError(
            "the model's layers cannot be read (it is a function or an endpoint, is scripted, traced or "
            "exported, or has no submodules): pass the original nn.Module or an ONNX file, or use a detector "
            "that can do without, such as fusion or attackdist"
        )
