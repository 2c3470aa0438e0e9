"""The Open Inference Protocol (KServe v2) over REST, with Triton's binary tensor extension.

With the extension a body is a JSON object followed by raw little-endian tensors, and a header gives
the length of the JSON.
"""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import torch
from msgspec import Meta, Struct

from depthguard.data.arrays import as_batch
from depthguard.data.batch import Batch, Input
from depthguard.errors import DepthguardError, first_line
from depthguard.models.endpoints import JSON_LENGTH
from depthguard.models.preprocessing import Preprocessing, Shape
from depthguard.pipeline.rows import Row
from depthguard.serving.admission import check_images, check_pixels, check_sides
from depthguard.serving.settings import Settings

OUTPUTS = {"label": "INT64", "score": "FP32", "p_value": "FP64", "flagged": "BOOL"}
MONITOR_OUTPUTS = {"probing": "BOOL", "monitored": "BOOL"}
DISPUTE_OUTPUTS = {"disputed": "BOOL", "second_label": "INT64"}

_DATATYPES = OUTPUTS | MONITOR_OUTPUTS | DISPUTE_OUTPUTS
_DTYPES = {"BOOL": "?", "UINT8": "u1", "INT64": "<i8", "FP32": "<f4", "FP64": "<f8"}
_LAYOUTS = "give FP32 N×C×H×W in [0, 1], or UINT8 N×H×W×C"
_LONGEST_ID = 2**16
_SHORT_JSON = 2**10

_Size = Annotated[int, Meta(ge=0)]


class _Parameters(Struct):
    """The parameters that mean something here. Clients send others, such as a priority."""

    binary_data_size: _Size | None = None  # of an input
    binary_data: bool | None = None  # of an output
    binary_data_output: bool | None = None  # of a request
    classification: int | None = None  # of an output; Triton's, and refused


class _Parametrised(Struct, kw_only=True):
    parameters: _Parameters | None = None

    @property
    def given(self) -> _Parameters:
        return self.parameters or _Parameters()


class _Input(_Parametrised):
    name: Literal["images"]
    datatype: Literal["FP32", "UINT8"]
    shape: Annotated[list[_Size], Meta(max_length=8)]
    data: Any = None


class _Output(_Parametrised):
    name: str


class _Request(_Parametrised):
    inputs: Annotated[list[_Input], Meta(min_length=1, max_length=1)]
    id: Annotated[str, Meta(max_length=_LONGEST_ID)] | None = None
    outputs: list[_Output] | None = None


@dataclass(frozen=True)
class Inference:
    """A request, read and checked."""

    id: str | None
    batch: Batch
    outputs: dict[str, bool]  # the names that were asked for, in order, and whether each is to be binary


def model_metadata(
    name: str, shape: Shape, offered: Sequence[str], facts: Mapping[str, Any]
) -> dict[str, Any]:
    return {
        "name": name,
        "platform": "depthguard",
        "inputs": [{"name": "images", "datatype": "FP32", "shape": [-1, *shape]}],
        "outputs": [{"name": output, "datatype": _DATATYPES[output], "shape": [-1]} for output in offered],
        "parameters": facts,
    }


def model_config(
    name: str, shape: Shape, offered: Sequence[str], facts: Mapping[str, Any], max_batch_size: int
) -> dict[str, Any]:
    """Triton's model configuration, whose shapes leave the batch out."""
    outputs = []
    for output in offered:
        datatype = f"TYPE_{_DATATYPES[output]}"
        outputs.append({"name": output, "data_type": datatype, "dims": [1], "reshape": {"shape": []}})

    return {
        "name": name,
        "platform": "depthguard",
        "max_batch_size": max_batch_size,
        "input": [{"name": "images", "data_type": "TYPE_FP32", "dims": list(shape)}],
        "output": outputs,
        "dynamic_batching": {},
        "parameters": {key: {"string_value": str(value)} for key, value in facts.items()},
    }


def decode(
    json_length: str | None,
    offered: Sequence[str],
    body: bytes,
    preprocessing: Preprocessing,
    settings: Settings,
) -> Inference:
    """Read a request. ``json_length`` is the header's value, and ``offered`` the outputs it may ask for."""
    end = len(body) if json_length is None else _json_end(json_length, len(body))
    request = _parse(body[:end])
    outputs = _chosen_outputs(request, offered)

    tensor = request.inputs[0]
    raw = memoryview(body)[end:]
    _check_consistent(tensor, raw)

    values = _from_bytes(tensor, raw) if tensor.data is None else _from_json(tensor)
    _check_size(values, settings)

    inputs = [Input(sha256=hashlib.sha256(image).hexdigest() if settings.log else None) for image in values]

    return Inference(
        request.id, Batch(torch.from_numpy(_as_readings(values, preprocessing)), inputs), outputs
    )


def is_final(body: bytes, json_length: str | None, preprocessing: Preprocessing) -> bool:
    """Whether the request is a short JSON object, and then raw pixels that need no resize."""
    if json_length is None or (end := _json_end(json_length, len(body))) > _SHORT_JSON:
        return False

    channels, height, width = preprocessing.shape
    return _parse(body[:end]).inputs[0].shape[1:] in ([channels, height, width], [height, width, channels])


def encode(name: str, request: Inference, rows: Sequence[Row]) -> tuple[bytes, dict[str, str]]:
    """The response's body and headers."""
    outputs = []
    tensors = []
    for output, binary in request.outputs.items():
        datatype = _DATATYPES.get(output, "FP32")  # the others are signals
        values = np.array([row.cell(output) or 0 for row in rows], _DTYPES[datatype])

        entry: dict[str, Any] = {"name": output, "datatype": datatype, "shape": [len(values)]}
        if binary:
            entry["parameters"] = {"binary_data_size": values.nbytes}
            tensors.append(values.tobytes())
        else:
            entry["data"] = values.tolist()
        outputs.append(entry)

    identity = {} if request.id is None else {"id": request.id}
    head = json.dumps({"model_name": name, **identity, "outputs": outputs}).encode()
    if not tensors:
        return head, {"Content-Type": "application/json"}

    headers = {"Content-Type": "application/octet-stream", JSON_LENGTH: str(len(head))}
    return b"".join([head, *tensors]), headers


def _parse(text: bytes) -> _Request:
    try:
        return msgspec.convert(json.loads(text, object_pairs_hook=_without_repeats), _Request)
    except DepthguardError:
        raise
    except msgspec.ValidationError as error:
        raise DepthguardError(
            f"{first_line(error)[:200]}; give a JSON object with the one input 'images': {_LAYOUTS}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise DepthguardError(
            f"the body is not JSON ({first_line(error)}): binary tensors need the header {JSON_LENGTH}, "
            "and image files go to /check"
        ) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers differ on which of two equal keys counts, so the other's images would go unchecked."""
    members = dict(pairs)
    if len(members) < len(pairs):
        raise DepthguardError("a JSON object has the same key twice: give each once")

    return members


def _json_end(header: str, size: int) -> int:
    with suppress(ValueError):
        end = int(header)
        if 0 < end <= size:
            return end

    raise DepthguardError(f"{JSON_LENGTH} is not from 1 to {size}: give the length of the JSON, in bytes")


def _chosen_outputs(request: _Request, offered: Sequence[str]) -> dict[str, bool]:
    asked = request.outputs or [_Output(name=name) for name in offered]

    chosen = {}
    for output in asked:
        if output.name not in offered:
            raise DepthguardError(f"there is no output {output.name[:80]!r}: ask for {', '.join(offered)}")
        if output.given.classification:
            raise DepthguardError("the classification extension is not supported: ask for 'label' as it is")

        binary = output.given.binary_data
        if binary is None:
            binary = request.given.binary_data_output
        chosen[output.name] = bool(binary)

    return chosen


def _as_readings(values: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """``as_batch``, with a short cut for the commonest request. Each call of torch gives up Python's lock."""
    channels, height, width = preprocessing.shape
    if values.dtype != np.uint8 or values.shape[1:] != (height, width, channels):
        return as_batch(values, preprocessing).numpy()

    return np.divide(values.transpose(0, 3, 1, 2), 255, dtype=np.float32, order="C")


def _check_consistent(tensor: _Input, raw: memoryview) -> None:
    if len(tensor.shape) != 4 or not all(0 < side < 2**32 for side in tensor.shape):
        raise DepthguardError(f"wrong shape {tensor.shape}: {_LAYOUTS}, with at least one image")

    declared = tensor.given.binary_data_size
    if (declared is None) == (tensor.data is None):
        raise DepthguardError("give the images either as 'data' or as binary data with 'binary_data_size'")
    if len(raw) != (declared or 0):
        raise DepthguardError(
            f"{len(raw)} bytes follow the JSON but binary_data_size is {declared}: check {JSON_LENGTH}"
        )


def _from_bytes(tensor: _Input, raw: memoryview) -> np.ndarray:
    dtype = np.dtype(_DTYPES[tensor.datatype])

    needed = math.prod(tensor.shape) * dtype.itemsize
    if len(raw) != needed:
        raise DepthguardError(
            f"{tensor.datatype} of shape {tensor.shape} takes {needed} bytes, not "
            f"{len(raw)}: check the shape and the datatype"
        )

    return np.frombuffer(raw, dtype).reshape(tensor.shape)


def _from_json(tensor: _Input) -> np.ndarray:
    """The protocol allows the values flat, in row-major order, or nested."""
    try:
        values = np.array(tensor.data)
    except ValueError:  # the lists are ragged
        values = np.array(None)
    if values.dtype.kind not in "iuf":
        raise DepthguardError("'data' is not an array of pixel values: give numbers, flat or nested")

    # Any other nesting is another layout, which reshaping would scramble.
    is_in_order = values.ndim <= 2 or list(values.shape) == tensor.shape[-values.ndim :]
    if not is_in_order or values.size != math.prod(tensor.shape):
        raise DepthguardError(
            f"'data' does not have the shape {tensor.shape}: make them agree, flat or nested"
        )

    with np.errstate(over="ignore", invalid="ignore"):  # infinite pixels are refused with other bad values
        pixels = values.astype(_DTYPES[tensor.datatype])
    if tensor.datatype == "UINT8" and (pixels != values).any():
        raise DepthguardError("UINT8 data must be whole numbers from 0 to 255: send fractions as FP32")

    return pixels.reshape(tensor.shape)


def _check_size(values: np.ndarray, settings: Settings) -> None:
    _, height, width = sorted(values.shape[1:])  # the channels may be at either end

    check_images(len(values), settings)
    check_pixels(len(values) * height * width, settings)
    check_sides(width, height)
