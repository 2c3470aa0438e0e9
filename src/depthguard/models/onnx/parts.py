"""The layers of a graph, which has no modules: the ends of its parts, such as residual blocks.

A part ends at a tensor through which all of an image's information passes. The activation that follows
belongs to the part, and steps that only rearrange values are no part.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from onnx import NodeProto

from depthguard.models.onnx.graph import Graph, inputs_of

_WEIGHTED = ("Conv", "Gemm", "MatMul", "Attention", "LayerNormalization")  # also within a longer name
_MEASURING = {"Shape", "Size"}
_RETYPING = {"Cast", "CastLike", "DequantizeLinear", "Dropout", "Identity", "QuantizeLinear"}
_REARRANGING = _RETYPING | {"Flatten", "Pad", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_ARITHMETIC = {"Add", "Div", "Max", "Min", "Mul", "Neg", "Pow", "Sub", "QLinearAdd", "QLinearMul"}
_ACTIVATIONS = {"Clip", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "PRelu"}
_ACTIVATIONS |= {"Relu", "Selu", "Sigmoid", "Softplus", "Swish", "Tanh", "QLinearLeakyRelu", "QLinearSigmoid"}
_ELEMENTWISE = _RETYPING | _ARITHMETIC | _ACTIVATIONS | {"BatchNormalization"}


@dataclass(frozen=True)
class GraphPart:
    tensor: str
    kind: str
    has_weights: bool


def parts_before(graph: Graph, logits: str) -> list[GraphPart]:
    """From the input to the logits, which are the last part's tensor."""
    parts: list[GraphPart] = []
    is_open = False  # whether the last part takes in an activation that comes now

    for tensor, operators in _steps(graph, logits):
        if _ELEMENTWISE.issuperset(operators):
            if is_open:
                parts[-1] = replace(parts[-1], tensor=tensor)
        elif _REARRANGING.issuperset(operators):
            is_open = False
        else:
            parts.append(_part(tensor, operators))
            is_open = True

    return [*parts[:-1], replace(parts[-1], tensor=logits)] if parts else []


def image_tensors(graph: Graph, nodes: list[NodeProto]) -> set[str]:
    """Those that depend on the pixels, and not only on the images' shape."""
    tensors = {graph.input.name}
    for node in nodes:
        if node.op_type not in _MEASURING and not tensors.isdisjoint(inputs_of(node)):
            tensors.update(filter(None, node.output))

    return tensors


def _steps(graph: Graph, logits: str) -> Iterator[tuple[str, list[str]]]:
    """Each tensor that all paths pass, with the operators since the one before."""
    nodes = graph.nodes_for([logits])
    flowing = image_tensors(graph, nodes)
    nodes = [node for node in nodes if not flowing.isdisjoint(node.output)]

    readers = Counter(tensor for node in nodes for tensor in inputs_of(node))
    readers[logits] += 1

    alive = {graph.input.name}
    operators = []
    for node in nodes:
        readers.subtract(inputs_of(node))
        alive = {tensor for tensor in alive.union(node.output) if readers[tensor] > 0}
        operators.append(node.op_type)

        if len(alive) == 1:
            yield min(alive), operators
            operators = []


def _part(tensor: str, operators: list[str]) -> GraphPart:
    main = [operator for operator in operators if operator not in _ELEMENTWISE | _REARRANGING]
    has_weights = any(word in operator for operator in main for word in _WEIGHTED)

    return GraphPart(tensor, kind=main[0] if len(main) == 1 else "Block", has_weights=has_weights)
