"""An ONNX graph, run in torch for the sake of its gradients. It is in float32 and on the CPU throughout.

onnx2pytorch and onnx2torch would do this, but both need torchvision.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

from depthguard.models.feeding import Feed
from depthguard.models.onnx import arithmetic, fused, quantised, shaping, windows
from depthguard.models.onnx.graph import Graph, inputs_of
from depthguard.models.runtime import Runtime

Values = dict[str, Tensor]

# Each takes a node's inputs in order, and its attributes by name. One that it does not know is an error.
OPERATORS: dict[str, Callable[..., Any]] = (
    arithmetic.OPERATORS | shaping.OPERATORS | windows.OPERATORS | quantised.OPERATORS
)
_DOMAINS = ("", "ai.onnx", "com.microsoft")


@dataclass(frozen=True)
class Step:
    node: NodeProto
    function: Callable[..., Any]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @classmethod
    def of(cls, node: NodeProto, opset: int) -> Self:
        function = _function(node, opset)

        options = {}
        for attribute in node.attribute:
            options[attribute.name] = _setting(helper.get_attribute_value(attribute), opset)

        if node.op_type == "Split":
            options.setdefault("num_outputs", len(node.output))

        return cls(node, partial(function, **options), tuple(node.input), tuple(node.output))

    def run(self, values: Values) -> None:
        arguments: list[Any] = [values[name] if name else None for name in self.inputs]
        if self.node.op_type == "If":
            arguments.append(values)

        results = self.function(*arguments)
        values.update(zip(self.outputs, [results] if torch.is_tensor(results) else results, strict=False))


@dataclass(frozen=True)
class Program:
    constants: Values
    steps: list[Step]
    last_reads: list[list[str]]  # for each step, the tensors that no later one needs
    outputs: list[str]

    @classmethod
    def of(cls, graph: GraphProto, nodes: Iterable[NodeProto], opset: int) -> Self:
        """What needs no input, such as dequantised weights, is computed now."""
        constants = {tensor.name: _tensor(tensor) for tensor in graph.initializer}

        steps = []
        for node in nodes:
            step = Step.of(node, opset)
            if all(name in constants for name in inputs_of(node)):
                step.run(constants)
            else:
                steps.append(step)

        readers = {name: index for index, step in enumerate(steps) for name in inputs_of(step.node)}
        last_reads: list[list[str]] = [[] for _ in steps]
        for name, index in readers.items():
            last_reads[index].append(name)

        outputs = [info.name for info in graph.output]
        return cls(constants, steps, last_reads, outputs)

    def run(self, inputs: Values, wanted: Collection[str]) -> Values:
        values = self.constants | inputs
        for step, spent in zip(self.steps, self.last_reads, strict=True):
            step.run(values)
            for name in spent:
                if name not in wanted:
                    values.pop(name, None)

        return {name: values[name] for name in wanted}


class TorchCopy(Runtime):
    why_no_gradients = None

    def __init__(self, graph: Graph, feed: Feed, program: Program, logits: str) -> None:
        super().__init__()
        self.graph = graph
        self.feed = feed
        self.program = program
        self.logits = logits
        self.takes_levels = feed.dtype == torch.uint8

    @classmethod
    def of(cls, graph: Graph, feed: Feed, logits: str) -> Self:
        """Only what this tensor needs is converted. The other outputs are None."""
        with torch.inference_mode(False):
            program = Program.of(graph.proto.graph, graph.nodes_for([logits]), graph.opset)

        return cls(graph, feed, program, logits)

    def read(self, x: Tensor, layers: Collection[str]) -> tuple[Any, dict[str, Tensor]]:
        tapped = {name: self.graph.tensors[name] for name in layers}
        wanted = {self.logits, *tapped.values()}

        def run(batch: Tensor) -> Values:
            return self.program.run({self.graph.input.name: self.feed.laid_out(batch)}, wanted)

        # A graph that takes one image at a time still runs on all of them at once.
        batches = self.feed.batches(x.cpu())
        if len(batches) == 1:
            runs = {tensor: [value] for tensor, value in run(batches[0]).items()}
        else:
            runs = {tensor: list(value) for tensor, value in torch.vmap(run)(torch.stack(batches)).items()}

        values = {tensor: self.feed.joined(parts, len(x)).to(x.device) for tensor, parts in runs.items()}
        returned = {
            name: values[tensor] if tensor == self.logits else None
            for name, tensor in self.graph.outputs.items()
        }
        return returned, {name: values[tensor] for name, tensor in tapped.items()}


def _function(node: NodeProto, opset: int) -> Callable[..., Any]:
    operators = OPERATORS | {"If": _branch}
    if opset < 13:
        operators |= arithmetic.BEFORE_OPSET_13
    if opset < 11:
        operators |= windows.BEFORE_OPSET_11
    if node.domain == "com.microsoft":
        operators |= fused.OPERATORS

    if node.domain not in _DOMAINS or node.op_type not in operators:
        raise NotImplementedError(f"the operator {node.op_type} is not supported")

    return operators[node.op_type]


def _branch(condition: Tensor, values: Values, *, then_branch: Program, else_branch: Program) -> list[Tensor]:
    branch = then_branch if condition else else_branch
    results = branch.run(values, branch.outputs)

    return [results[name] for name in branch.outputs]


def _setting(value: Any, opset: int) -> Any:
    if isinstance(value, TensorProto):
        return _tensor(value)
    if isinstance(value, GraphProto):
        return Program.of(value, value.node, opset)

    return value.decode() if isinstance(value, bytes) else value


def _tensor(proto: TensorProto) -> Tensor:
    array = numpy_helper.to_array(proto)
    is_float = "float" in array.dtype.name

    return torch.from_numpy(array.astype(np.float32) if is_float else array.copy())
