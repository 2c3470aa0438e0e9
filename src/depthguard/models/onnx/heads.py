"""Taking a final softmax or ZipMap off an output. A probability that rounds to 0 or 1 has lost its margin."""

from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

_RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
_RETYPING = ("Identity", "Cast", "QuantizeLinear", "DequantizeLinear")
_SOFTMAX = ("Softmax", "LogSoftmax", "QLinearSoftmax")
_SIGMOID = ("Sigmoid", "QLinearSigmoid")


def peel_head(graph: GraphProto, output: ValueInfoProto) -> str | None:
    """The tensor of the logits behind an output of probabilities, in that output's shape. Else None.

    Any nodes that it takes are added to the graph. A sigmoid for each of several classes is left on.
    """
    makers = {tensor: node for node in graph.node for tensor in node.output}
    dims = [dim.dim_value for dim in output.type.tensor_type.shape.dim]
    if sum(length > 1 for length in dims[1:]) > 1:  # a map, such as one of attention
        return None

    reshapes = []
    node = makers.pop(output.name, None)
    while node is not None and node.op_type in _RESHAPING + _RETYPING:
        if node.op_type in _RESHAPING:
            reshapes.append(node)
        node = makers.pop(node.input[0], None)

    heads = _SOFTMAX + _SIGMOID if is_one_number(output) else _SOFTMAX
    if node is None or node.op_type not in heads:
        return None

    logits = node.input[0]
    if node.op_type.startswith("QLinear"):
        dequantise = helper.make_node("DequantizeLinear", node.input[:3], [""])
        logits = _append(graph, dequantise, logits, f"{output.name}/logits")

    for number, reshape in enumerate(reversed(reshapes)):
        logits = _append(graph, reshape, logits, f"{output.name}/logits_{number}")

    return logits


def take_off_zip_maps(graph: GraphProto) -> list[str] | None:
    """Make each output of dicts a tensor again. Gives the dicts' keys, if they are names."""
    zip_maps = {node.output[0]: node for node in graph.node if node.op_type == "ZipMap"}

    names = None
    for output in graph.output:
        node = zip_maps.get(output.name)
        if node is not None:
            (keys,) = node.attribute
            names = [name.decode() for name in keys.strings] or names
            shape = [None, len(keys.strings or keys.ints)]

            node.CopyFrom(helper.make_node("Identity", node.input, node.output))
            output.CopyFrom(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, shape))

    return names


def is_one_number(output: ValueInfoProto) -> bool:
    """For each image."""
    dims = [dim.dim_value for dim in output.type.tensor_type.shape.dim]
    return len(dims) > 0 and all(length == 1 for length in dims[1:])


def _append(graph: GraphProto, pattern: NodeProto, source: str, result: str) -> str:
    """Add a node like ``pattern``, from ``source`` to ``result``."""
    node = graph.node.add()
    node.CopyFrom(pattern)
    node.name = result
    node.input[0] = source
    node.output[0] = result

    return result
