"""``--model http://HOST/v2/models/NAME``: a model behind the Open Inference Protocol, as Triton serves it."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from io import BytesIO
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import torch
from torch import Tensor

from depthguard.errors import DepthguardError, first_line
from depthguard.models.endpoints import JSON_LENGTH, Endpoint, Refused
from depthguard.models.feeding import Feed
from depthguard.models.function_models import FunctionModel
from depthguard.models.runtime import Runtime

_PATH = re.compile(r"(?P<model>(?P<server>.*/v2)/models/[^/]+(/versions/[^/]+)?)(/infer)?/?")
_FLOATS = {"FP16": "float16", "FP32": "float32", "FP64": "float64"}
_WHY_NO_GRADIENTS = "it is behind an endpoint"


@dataclass(frozen=True)
class Input:
    name: str
    datatype: str


_USUAL_INPUT = Input("input-0", "FP32")


class Client:
    """Asks one model about arrays. ``outputs`` are those to ask for; with none, the server sends all."""

    def __init__(
        self, endpoint: Endpoint, path: str, image: Input, outputs: list[str], is_binary: bool
    ) -> None:
        self._endpoint = endpoint
        self._path = path
        self._input = image
        self._outputs = outputs
        self._is_binary = is_binary  # whether the server takes and gives tensors as raw bytes
        self._most_images: int | None = None

    def infer(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """The float outputs."""
        answer, raw = self._endpoint.ask(f"{self._path}/infer", *self._request(images))

        with _following_the_protocol(self._endpoint):
            return _arrays(answer["outputs"], BytesIO(raw), self._outputs)

    def infer_batch(self, images: np.ndarray) -> dict[str, np.ndarray]:
        """A gateway may hide the server's limit on a batch. So a refused one is sent again in halves."""
        most = min(self._most_images or len(images), len(images))
        try:
            runs = [self.infer(images[start : start + most]) for start in range(0, len(images), most)]
        except Refused:
            if most == 1:
                self._most_images = None  # the size was not the cause
                raise
            self._most_images = most // 2
            return self.infer_batch(images)

        if len(runs) == 1:
            return runs[0]
        return {name: np.concatenate([np.atleast_1d(run[name]) for run in runs]) for name in runs[0]}

    def _request(self, images: np.ndarray) -> tuple[bytes, dict[str, str]]:
        """The body and the headers."""
        tensor: dict[str, Any] = {
            "name": self._input.name,
            "datatype": self._input.datatype,
            "shape": images.shape,
        }
        request: dict[str, Any] = {"inputs": [tensor]}
        if self._outputs:
            request["outputs"] = [{"name": name} for name in self._outputs]

        if not self._is_binary:
            tensor["data"] = images.ravel().tolist()
            return json.dumps(request).encode(), {"Content-Type": "application/json"}

        # Triton cannot write FP16 in JSON.
        request["parameters"] = {"binary_data_output": True}
        for output in request.get("outputs", ()):
            output["parameters"] = {"binary_data": True}
        tensor["parameters"] = {"binary_data_size": images.nbytes}

        head = json.dumps(request).encode()
        return head + images.tobytes(), {
            "Content-Type": "application/octet-stream",
            JSON_LENGTH: str(len(head)),
        }


class RemoteModel(Runtime):
    """A model that declares its input. ``outputs`` are the names of all, so that each keeps its position."""

    why_no_gradients = _WHY_NO_GRADIENTS

    def __init__(self, client: Client, feed: Feed, outputs: list[str], is_coarse: bool) -> None:
        super().__init__()
        self.client = client
        self.feed = feed
        self.outputs = outputs

        self.takes_levels = feed.dtype == torch.uint8
        self.is_coarse = is_coarse
        self.channels = feed.channels
        self.size = feed.size
        self.values = feed.values

    def read(self, x: Tensor, layers: Collection[str]) -> tuple[Any, dict[str, Tensor]]:
        feed = self.feed
        infer = self.client.infer_batch if feed.batch is None else self.client.infer
        runs = [infer(feed.as_input(batch).numpy()) for batch in feed.batches(x.detach().cpu())]

        returned: dict[str, Tensor | None] = dict.fromkeys(self.outputs)
        for name in runs[0]:
            returned[name] = feed.joined([torch.from_numpy(run[name]) for run in runs], len(x)).to(x.device)

        return returned, {}


def load_remote(address: str) -> Runtime:
    """This connects, to read what the model takes and gives."""
    endpoint = Endpoint.at(address)
    paths = _PATH.fullmatch(urlsplit(address).path)
    if paths is None:
        raise DepthguardError("the address names no model: write http://HOST:PORT/v2/models/NAME")

    with _following_the_protocol(endpoint):
        return _as_described(endpoint, paths["model"], paths["server"])


def _as_described(endpoint: Endpoint, path: str, server_path: str) -> Runtime:
    described = endpoint.get(path)
    inputs = described.get("inputs") or []
    outputs = described.get("outputs") or []
    scores = [output for output in outputs if _could_be_scores(output)]

    if not inputs and "name" not in described:
        raise KeyError("name")
    if len(inputs) > 1:
        raise endpoint.fault(f"declares {len(inputs)} inputs", "it must declare one, the images")
    if outputs and not scores:
        raise endpoint.fault("declares no float output of shape N×classes", "serve its scores")

    # A gateway may pass on only the model's own routes.
    extensions: list[str] = []
    most_images = None
    with suppress(DepthguardError):
        extensions = endpoint.get(server_path).get("extensions") or []
        if "model_configuration" in extensions:
            most_images = int(endpoint.get(f"{path}/config").get("max_batch_size", 0)) or None

    is_half = any(tensor["datatype"] == "FP16" for tensor in (*inputs, *scores))
    is_binary = "binary_tensor_data" in extensions

    image = Input(inputs[0]["name"], inputs[0]["datatype"]) if inputs else _USUAL_INPUT
    client = Client(endpoint, path, image, [str(output["name"]) for output in scores], is_binary)

    if not inputs:  # as KServe's and MLServer's own runtimes leave it
        model = FunctionModel(client.infer_batch)
        model.why_no_gradients = _WHY_NO_GRADIENTS
        return model

    dims = [int(length) if length > 0 else None for length in inputs[0]["shape"]]
    feed = Feed.declared(dims, _FLOATS.get(image.datatype, image.datatype.lower()))
    if feed.batch is None:
        feed = replace(feed, most_images=most_images)

    return RemoteModel(client, feed, [str(output["name"]) for output in outputs], is_half)


def _could_be_scores(output: dict[str, Any]) -> bool:
    long_axes = sum(length > 1 for length in output["shape"][1:])
    return output["datatype"] in _FLOATS and long_axes <= 1


def _arrays(outputs: list[dict[str, Any]], raw: BytesIO, wanted: list[str]) -> dict[str, np.ndarray]:
    """Those that are wanted, or else all floats. The ``raw`` tensors come in the order of the outputs."""
    arrays = {}
    for output in outputs:
        size = (output.get("parameters") or {}).get("binary_data_size")
        content = raw.read(size or 0)

        if output["name"] in wanted or (not wanted and output["datatype"] in _FLOATS):
            values = output["data"] if size is None else np.frombuffer(content, _FLOATS[output["datatype"]])
            arrays[output["name"]] = np.array(values, np.float32).reshape(output["shape"])

    return {name: arrays[name] for name in wanted or arrays}


@contextmanager
def _following_the_protocol(endpoint: Endpoint) -> Iterator[None]:
    try:
        yield
    except DepthguardError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        what = f"does not follow the Open Inference Protocol ({type(error).__name__}: {first_line(error)})"
        raise endpoint.fault(what, "check the address") from error
