"""ONNX Runtime's sessions for one graph, each made when its outputs are first asked for."""

from collections.abc import Sequence
from typing import Any

import onnxruntime
import torch
from torch import Tensor

from depthguard.errors import DepthguardError, first_line, warn
from depthguard.models.feeding import Feed
from depthguard.models.onnx.graph import Graph

_MOST_SESSIONS = 4  # each holds the weights again
_FATAL_ONLY = 4
_CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"


class Sessions:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._device = torch.device("cpu")  # of the last images
        self._open: dict[
            tuple[tuple[str, ...], int, torch.device], Any
        ] = {}  # the one that was used last comes last

    def __reduce__(self) -> tuple[type, tuple[Graph]]:
        """A session cannot be copied or pickled."""
        return Sessions, (self._graph,)

    def run(self, x: Tensor, tensors: Sequence[str], feed: Feed) -> dict[str, Tensor]:
        """These tensors, as floats on the CPU, with a row for each image."""
        self._device = x.device
        runs = [self.run_once(feed.as_input(batch), tensors) for batch in feed.batches(x.detach().cpu())]

        return {tensor: feed.joined([run[tensor] for run in runs], len(x)) for tensor in tensors}

    def run_once(self, images: Tensor, tensors: Sequence[str]) -> dict[str, Tensor]:
        names = tuple(dict.fromkeys(tensors))
        session = self._session(names)
        try:
            arrays = session.run(names, {self._graph.input.name: images.numpy()})
        except Exception as error:
            raise DepthguardError(
                f"the model fails on an input of shape {'×'.join(map(str, images.shape))} "
                f"({first_line(error)[:300]}): check the images' channel count and size, or export it again"
            ) from error

        return {name: torch.from_numpy(array) for name, array in zip(names, arrays, strict=True)}

    def close(self, tensors: Sequence[str]) -> None:
        self._open.pop((tuple(dict.fromkeys(tensors)), torch.get_num_threads(), self._device), None)

    def _session(self, tensors: tuple[str, ...]) -> Any:
        key = (tensors, torch.get_num_threads(), self._device)
        self._open[key] = self._open.pop(key, None) or self._start(*key)

        if len(self._open) > _MOST_SESSIONS:
            del self._open[next(iter(self._open))]

        return self._open[key]

    def _start(self, tensors: tuple[str, ...], threads: int, device: torch.device) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _FATAL_ONLY
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores next

        model = self._graph.giving(tensors).SerializeToString()
        try:
            return onnxruntime.InferenceSession(
                model, options, providers=providers(device), enable_fallback=0
            )
        except Exception as error:
            raise DepthguardError(
                f"ONNX Runtime cannot load the model ({first_line(error)[:300]}): "
                "upgrade onnxruntime, or export the model with standard operators"
            ) from error


def providers(device: torch.device) -> list[Any]:
    """TF32 is off, as its three-digit products would move scores between devices."""
    if device.type == "cuda" and _CUDA in onnxruntime.get_available_providers():
        return [(_CUDA, {"device_id": device.index or 0, "use_tf32": 0}), _CPU]

    if device.type != "cpu":
        warn(
            f"this ONNX Runtime has no provider for {device.type}, so the model runs on the CPU: "
            "for CUDA, install onnxruntime-gpu in its place"
        )

    return [_CPU]
