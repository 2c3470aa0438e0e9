"""ONNX Runtime's sessions for one graph, each made when its outputs are first asked for."""

from collections.abc import Sequence
from typing import Any

import onnxruntime
import torch
from torch import Tensor

from depthguard.errors import DepthguardError, first_line
from depthguard.models.feeding import Feed
from depthguard.models.onnx.graph import Graph

_MOST_SESSIONS = 4  # each holds the weights again
_FATAL_ONLY = 4


class Sessions:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._open: dict[tuple[tuple[str, ...], int], Any] = {}  # the one that was used last comes last

    def __reduce__(self) -> tuple[type, tuple[Graph]]:
        """A session cannot be copied or pickled."""
        return Sessions, (self._graph,)

    def run(self, x: Tensor, tensors: Sequence[str], feed: Feed) -> dict[str, Tensor]:
        """These tensors, as floats on the CPU, with a row for each image."""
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
        self._open.pop((tuple(dict.fromkeys(tensors)), torch.get_num_threads()), None)

    def _session(self, tensors: tuple[str, ...]) -> Any:
        key = (tensors, torch.get_num_threads())
        self._open[key] = self._open.pop(key, None) or self._start(*key)

        if len(self._open) > _MOST_SESSIONS:
            del self._open[next(iter(self._open))]

        return self._open[key]

    def _start(self, tensors: tuple[str, ...], threads: int) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _FATAL_ONLY
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores next

        model = self._graph.giving(tensors).SerializeToString()
        try:
            return onnxruntime.InferenceSession(
                model, options, providers=["CPUExecutionProvider"], enable_fallback=0
            )
        except Exception as error:
            raise DepthguardError(
                f"ONNX Runtime cannot load the model ({first_line(error)[:300]}): "
                "upgrade onnxruntime, or export the model with standard operators"
            ) from error
