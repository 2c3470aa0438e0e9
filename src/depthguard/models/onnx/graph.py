"""An ONNX file, read: its input, its outputs, its identity, and the nodes that a tensor needs."""

import ast
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from depthguard.errors import DepthguardError, first_line
from depthguard.models.feeding import Feed
from depthguard.models.onnx.heads import is_one_number, peel_head, take_off_zip_maps

EXPORT_FORMAT = "depthguard-export"  # in the metadata of a file that `depthguard export` wrote

_CLASS_KEYS = ("names", "classes", "class_names", "labels", "id2label")  # in the metadata
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_COARSE = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_LARGEST = 2**31 - 2**24  # bytes in a protobuf message, less some room for the nodes


@dataclass(frozen=True)
class Graph:
    proto: ModelProto  # with its weights inside and its functions inlined
    input: ValueInfoProto
    # For each output, the tensor to read: that before any final softmax, and None if it is not of floats.
    outputs: dict[str, str | None]
    has_softmax: bool  # or another last step that was taken off
    digest: bytes
    classes: list[str] | None  # if the file names them

    @cached_property
    def feed(self) -> Feed:
        declared = self.input.type.tensor_type
        dims = [max(dim.dim_value, 0) or None for dim in declared.shape.dim]
        type_name = helper.tensor_dtype_to_np_dtype(declared.elem_type).name

        return Feed.declared(dims if declared.HasField("shape") else [None] * 4, type_name)

    @cached_property
    def is_coarse(self) -> bool:
        """Whether it is quantised, or in half precision."""
        graph = self.proto.graph
        is_quantised = any(re.search("Quant|QLinear|NBits", node.op_type) for node in graph.node)

        return is_quantised or any(tensor.data_type in _COARSE for tensor in graph.initializer)

    @cached_property
    def quantises_dynamically(self) -> bool:
        """Such a graph takes its scales from the whole batch."""
        return any(node.op_type.startswith("DynamicQuantize") for node in self.proto.graph.node)

    @property
    def opset(self) -> int:
        return next(
            (entry.version for entry in self.proto.opset_import if entry.domain in ("", "ai.onnx")), 1
        )

    @cached_property
    def tensors(self) -> dict[str, str]:
        """Each tensor under its name as a layer, which a spec can hold. Guard files keep these names."""
        tensors: dict[str, str] = {}
        for node in self.proto.graph.node:
            for tensor in filter(None, node.output):
                name = re.sub(r"\W+", "_", tensor.replace("_output_0", "")).strip("_") or "tensor"
                while name in tensors:
                    name += "_"
                tensors[name] = tensor

        return tensors

    def tensor_of(self, output: str) -> str:
        """For the name or the position of a float output."""
        tensor = self.outputs[output] if output in self.outputs else list(self.outputs.values())[int(output)]
        assert tensor is not None

        return tensor

    def nodes_for(self, tensors: Iterable[str]) -> list[NodeProto]:
        """Those that the tensors need, in an order in which they can run."""
        nodes = self.proto.graph.node
        makers = {tensor: index for index, node in enumerate(nodes) for tensor in node.output if tensor}

        needs: dict[int, list[int]] = {}
        waiting = [makers[tensor] for tensor in tensors if tensor in makers]
        while waiting:
            index = waiting.pop()
            if index not in needs:
                needs[index] = [makers[tensor] for tensor in inputs_of(nodes[index]) if tensor in makers]
                waiting += needs[index]

        # The file's own order keeps few tensors alive, but some tools add nodes at the end.
        if all(earlier < index for index in needs for earlier in needs[index]):
            return [nodes[index] for index in sorted(needs)]

        try:
            return [nodes[index] for index in TopologicalSorter(needs).static_order()]
        except CycleError as error:
            raise DepthguardError("the ONNX graph runs in a circle: export the model again") from error

    def giving(self, tensors: Sequence[str]) -> ModelProto:
        """The model with these tensors as its outputs, and without what they do not need."""
        original = self.proto.graph
        nodes = self.nodes_for(tensors)
        used = {tensor for node in nodes for tensor in (*inputs_of(node), *node.output)}.union(tensors)

        model = ModelProto(ir_version=max(self.proto.ir_version, 4), opset_import=self.proto.opset_import)
        model.functions.extend(self.proto.functions)
        model.graph.name = original.name or "model"
        model.graph.node.extend(nodes)
        model.graph.input.append(self.input)
        model.graph.output.extend(ValueInfoProto(name=tensor) for tensor in dict.fromkeys(tensors))
        model.graph.initializer.extend(tensor for tensor in original.initializer if tensor.name in used)
        model.graph.sparse_initializer.extend(original.sparse_initializer)
        model.graph.value_info.extend(
            info for info in original.value_info if info.name in used and info.name not in tensors
        )

        return model


def read_graph(path: Path) -> Graph:
    try:
        graph = _read_graph(path)
        _ = graph.feed, graph.tensors, graph.is_coarse, graph.opset
        graph.giving([tensor for tensor in graph.outputs.values() if tensor])
    except (DepthguardError, MemoryError):
        raise
    except Exception as error:  # a damaged file can still be valid protobuf
        raise DepthguardError(f"{path} is damaged ({first_line(error)[:120]}): export it again") from error

    return graph


def _read_graph(path: Path) -> Graph:
    proto = read_proto(path)
    if is_export(proto):
        raise DepthguardError(
            f"{path} is an exported guard, which runs in ONNX Runtime by itself: give the original model"
        )

    _load_external_weights(proto, path)
    digest = hashlib.sha256()
    for part in _contents([proto.graph, *proto.functions, *proto.opset_import]):
        digest.update(len(part).to_bytes(8) + part)

    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto)

    image = _image_input(proto.graph, path)
    classes = take_off_zip_maps(proto.graph) or _names_in_metadata(proto)
    outputs, has_softmax = _outputs(proto.graph)
    if not any(outputs.values()):
        raise DepthguardError(f"{path} has no float output: export it so that it gives its scores")

    return Graph(proto, image, outputs, has_softmax, digest.digest(), classes)


def is_export(proto: ModelProto) -> bool:
    return any((entry.key, entry.value) == ("format", EXPORT_FORMAT) for entry in proto.metadata_props)


def external_files(path: Path) -> set[Path]:
    """Those that hold the model's weights."""
    entries = [entry for tensor in read_proto(path).graph.initializer for entry in tensor.external_data]

    return {path.parent / str(entry.value) for entry in entries if entry.key == "location"}


def inputs_of(node: NodeProto) -> Iterator[str]:
    """With the tensors that its branches read."""
    yield from filter(None, node.input)

    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from inputs_of(inner)


def read_proto(path: Path) -> ModelProto:
    """Without its external weights."""
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        if not proto.graph.node:
            raise ValueError("it has no nodes")
    except Exception as error:
        raise DepthguardError(
            f"{path} is not an ONNX model ({first_line(error)[:120]}): export it again"
        ) from error

    return proto


def _load_external_weights(proto: ModelProto, path: Path) -> None:
    """The library refuses a link, and a file that lies outside the model's folder."""
    try:
        onnx.load_external_data_for_model(proto, str(path.parent))
    except Exception as error:
        raise DepthguardError(
            f"cannot read the external weights of {path} ({first_line(error)[:200]}): "
            "keep their file beside it, under the name that it was exported with, and not as a link (cp -L)"
        ) from error

    if sum(len(tensor.raw_data) for tensor in proto.graph.initializer) > _LARGEST:
        raise DepthguardError(
            f"{path} has over 2 GB of weights: wrap its InferenceSession in a function, and give that"
        )


def _contents(value: Any) -> Iterator[bytes]:
    """What decides the outputs. Notes, and the place where the weights are stored, are left out."""
    if isinstance(value, TensorProto):
        yield repr((value.name, value.data_type, tuple(value.dims))).encode()
        is_text = value.data_type == TensorProto.STRING
        yield b"\0".join(value.string_data) if is_text else numpy_helper.to_array(value).tobytes()
    elif isinstance(value, GraphProto):
        yield from _contents([*value.node, *value.initializer, *value.sparse_initializer])
        yield repr([info.name for info in value.output]).encode()
    elif isinstance(value, onnx.FunctionProto):
        yield from _contents([value.name, *value.input, *value.output, *value.node])
    elif isinstance(value, NodeProto):
        yield repr((value.domain, value.op_type, tuple(value.input), tuple(value.output))).encode()
        for attribute in value.attribute:
            setting = attribute.ref_attr_name or helper.get_attribute_value(attribute)
            yield from _contents([attribute.name, setting])
    elif isinstance(value, list):
        for item in value:
            yield from _contents(item)
    elif hasattr(value, "SerializeToString"):
        yield value.SerializeToString(deterministic=True)
    else:
        yield repr(value).encode()


def _image_input(graph: GraphProto, path: Path) -> ValueInfoProto:
    weights = {tensor.name for tensor in graph.initializer}  # old exporters list these as inputs too
    inputs = [info for info in graph.input if info.name not in weights]

    if len(inputs) != 1 or not inputs[0].type.tensor_type.elem_type:
        names = ", ".join(info.name for info in inputs)
        raise DepthguardError(f"{path} takes the inputs [{names}]: export it with one tensor, the images")

    return inputs[0]


def _names_in_metadata(proto: ModelProto) -> list[str] | None:
    """A list, or a dict by index, as JSON or Python writes it. It must fit an output."""
    lengths = {dim.dim_value for output in proto.graph.output for dim in output.type.tensor_type.shape.dim}
    lengths -= {0, 1}

    for entry in proto.metadata_props:
        with suppress(ValueError, SyntaxError, LookupError, TypeError, RecursionError):
            names = ast.literal_eval(entry.value) if entry.key in _CLASS_KEYS else None
            if isinstance(names, dict):
                by_index = {int(index): name for index, name in names.items()}
                names = [by_index[index] for index in range(len(names))]
            if isinstance(names, list) and len(names) in lengths:
                return list(map(str, names))

    return None


def _outputs(graph: GraphProto) -> tuple[dict[str, str | None], bool]:
    outputs: dict[str, str | None] = {}
    peeled = []
    softmaxes = []
    for info in graph.output:
        outputs[info.name] = None
        if info.type.tensor_type.elem_type in _FLOATS:
            logits = peel_head(graph, info)
            outputs[info.name] = logits or info.name
            peeled += [logits] if logits else []
            softmaxes += [logits] if logits and not is_one_number(info) else []

    # The one output that ended in a softmax is the classifier's, whatever else there is. A sigmoid may
    # be a side output, such as a quality score.
    if len(softmaxes) == 1 and sum(map(bool, outputs.values())) > 1:
        outputs.setdefault("logits", softmaxes[0])

    return outputs, bool(peeled)
