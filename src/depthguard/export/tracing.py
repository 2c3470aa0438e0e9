"""From a function of tensors to an ONNX graph, by torch's exporter."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from io import BytesIO, StringIO
from typing import Any

import onnx
import onnx_ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from torch import Tensor, nn

from depthguard.errors import first_line

OPSET = 18
EXAMPLE_BATCH = 3  # the exporter would take a length of 1 for fixed

_LARGEST_BATCH = 2**30  # a bound for the tracer, which the graph does not keep

Function = Callable[..., Sequence[Tensor]]


class _Traced(nn.Module):
    def __init__(self, function: Function, weights: nn.Module | None) -> None:
        super().__init__()
        self.function = function
        self.weights = weights
        self.training = False

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.function(*inputs))


def trace(
    function: Function,
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str],
    *,
    free_batch: bool,
    weights: nn.Module | None = None,
) -> onnx.ModelProto:
    """``inputs`` are examples, by name. ``weights`` is any module that the function runs.

    With a free batch, each input's length is a multiple of the first one's.
    """
    examples = tuple(inputs.values())
    shapes = (_free_lengths(examples),) if free_batch else None

    with _quietly(), torch.no_grad():
        module = _Traced(function, weights)
        program = torch.export.export(module, examples, dynamic_shapes=shapes, strict=False)
        converted = torch.onnx.export(
            program,
            (),
            input_names=list(inputs),
            output_names=list(outputs),
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
        assert converted is not None
        _simplify(converted.model)

    # The runtime works out shapes itself, and these may hold the example's batch size.
    model = converted.model_proto
    del model.graph.value_info[:]

    return model


def trace_scripted(
    function: Function,
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str],
    *,
    free_batch: bool,
    weights: nn.Module | None = None,
) -> onnx.ModelProto:
    """As ``trace``, for weights that hold TorchScript, which only torch's older exporter reads."""
    examples = tuple(inputs.values())
    content = BytesIO()

    with _quietly(), torch.no_grad():
        module = _Traced(function, weights)
        torch.onnx.export(
            torch.jit.trace(module, examples, check_trace=False),
            examples,
            content,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: {0: "batch"} for name in (*inputs, *outputs)} if free_batch else None,
            opset_version=OPSET,
            dynamo=False,
        )

    return onnx.load_from_string(content.getvalue())


def root_cause(error: BaseException) -> str:
    """The exporter wraps an error in pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__

    return first_line(error)[:200]


def _simplify(model: onnx_ir.Model) -> None:
    """Not by the exporter's own optimiser, whose rules take a constant such as 1e-8 for 0 and drop it."""
    optimizer.inline(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)

    passes.RemoveUnusedNodesPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.DeduplicateInitializersPass()(model)


def _free_lengths(examples: Sequence[Tensor]) -> tuple[dict[int, Any], ...]:
    batch: Any = torch.export.Dim("batch", max=_LARGEST_BATCH)
    multiples = [len(example) // len(examples[0]) for example in examples]

    return tuple({0: batch if multiple == 1 else multiple * batch} for multiple in multiples)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, and prints whole graphs when it fails."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)

    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(disabled)
