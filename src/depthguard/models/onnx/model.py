"""``--model FILE.onnx``. Every value comes from ONNX Runtime."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from depthguard.errors import DepthguardWarning, first_line, warn
from depthguard.models.feeding import Feed
from depthguard.models.layers import Layer
from depthguard.models.onnx.graph import Graph
from depthguard.models.onnx.parts import parts_before
from depthguard.models.onnx.sessions import Sessions
from depthguard.models.onnx.torch_copy import TorchCopy
from depthguard.models.runtime import Runtime
from depthguard.numerics.noise import generator

# Differences between two sets of outputs, as shares of their spread.
_ROUNDING = 1e-4
_COPY_TOLERANCE = 0.01
_COARSE_COPY_TOLERANCE = 0.2  # a value that rounds the other way in one layer moves many in the next


class OnnxModel(Runtime):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.sessions = Sessions(graph)

        self.takes_levels = graph.feed.dtype == torch.uint8
        self.gives_logits = graph.has_softmax
        self.is_coarse = graph.is_coarse
        self.channels = graph.feed.channels
        self.size = graph.feed.size
        self.values = graph.feed.values
        self.register_buffer("digest", torch.tensor(list(graph.digest), dtype=torch.uint8))  # its fingerprint

        # What trial runs have shown, for each shape of image.
        self._feeds: dict[torch.Size, Feed] = {}
        self._copies: dict[tuple[torch.Size, str], TorchCopy | None] = {}
        self._harmless: dict[tuple[torch.Size, tuple[str, ...]], bool] = {}

    @property
    def output_tensors(self) -> list[str]:
        return [tensor for tensor in self.graph.outputs.values() if tensor]

    def read(self, x: Tensor, layers: Collection[str]) -> tuple[Any, dict[str, Tensor]]:
        tapped = {name: self.graph.tensors[name] for name in layers if name in self.graph.tensors}
        extra = tuple(sorted(set(tapped.values()) - set(self.output_tensors)))

        values = self._run(x, extra)
        if extra and not self._leaves_outputs_alone(x, extra):
            values |= self._run(x)

        values = {tensor: value.to(x.device) for tensor, value in values.items()}
        returned = {name: tensor and values[tensor] for name, tensor in self.graph.outputs.items()}
        return returned, {name: values[tensor] for name, tensor in tapped.items()}

    def layers(self, x: Tensor, output: str) -> tuple[Layer, ...]:
        parts = parts_before(self.graph, self.graph.tensor_of(output))
        shapes = self._shapes(x, [part.tensor for part in parts]) if parts else {}
        names = {tensor: name for name, tensor in self.graph.tensors.items()}

        layers: list[Layer] = []
        for part in parts:
            if part.tensor in shapes:
                name = names[part.tensor]
                layers.append(Layer(name, part.kind, shapes[part.tensor], part.has_weights, len(layers) + 1))

        return tuple(layers)

    def feed(self, x: Tensor) -> Feed:
        """How to run images like these, so that no answer depends on the rest of the batch."""
        shape = x.shape[1:]
        if shape not in self._feeds:
            alone = replace(self.graph.feed, most_images=1)
            in_batches = not self.graph.quantises_dynamically and self._takes_batches(_trial_images(x), alone)
            self._feeds[shape] = self.graph.feed if in_batches else alone

        return self._feeds[shape]

    def converted(self, x: Tensor, output: str) -> TorchCopy | None:
        key = (x.shape[1:], output)
        if key not in self._copies:
            feed = self.feed(x)
            try:
                self._copies[key] = TorchCopy.of(self.graph, feed, self.graph.tensor_of(output))
                self.check_copy(_trial_images(x), output, slack=3)  # noise gives outputs of little spread
            except (DepthguardWarning, torch.OutOfMemoryError):
                raise
            except Exception as error:
                self._drop_copy(key, f"it cannot be converted to torch: {first_line(error)[:120]}")

        return self._copies[key]

    def check_copy(self, x: Tensor, output: str, slack: float = 1) -> None:
        copy = self.converted(x, output)
        if copy is None:
            return

        copied = {name: value for name, value in copy(x).items() if value is not None}
        difference = _difference(copied, self(x))

        if not difference <= slack * (_COARSE_COPY_TOLERANCE if self.is_coarse else _COPY_TOLERANCE):
            reason = f"its copy in torch differs from ONNX Runtime by {difference:.0%} of the logits' spread"
            self._drop_copy((x.shape[1:], output), reason)

    def _drop_copy(self, key: tuple[torch.Size, str], reason: str) -> None:
        self._copies[key] = None
        self.why_no_gradients = reason
        warn(f"the ONNX model gives no gradients, as {reason}")

    def _run(self, x: Tensor, extra: tuple[str, ...] = ()) -> dict[str, Tensor]:
        return self.sessions.run(x, [*self.output_tensors, *extra], self.feed(x))

    def _takes_batches(self, trial: Tensor, alone: Feed) -> bool:
        """An input may declare a free batch, while the graph holds the size that it was traced at."""
        if self.graph.feed.batch == 1:
            return True

        one_by_one = self.sessions.run(trial, self.output_tensors, alone)
        try:
            together = self.sessions.run(trial, self.output_tensors, self.graph.feed)
        except Exception:
            return False

        return _difference(together, one_by_one) <= _ROUNDING

    def _leaves_outputs_alone(self, x: Tensor, extra: tuple[str, ...]) -> bool:
        """An extra output can keep the runtime from fusing nodes. In few bits, that changes the results."""
        key = (x.shape[1:], extra)
        if key not in self._harmless and not self.is_coarse:
            trial = _trial_images(x)
            self._harmless[key] = _difference(self._run(trial), self._run(trial, extra)) <= _ROUNDING

        return self._harmless.get(key, False)

    def _shapes(self, x: Tensor, tensors: list[str]) -> dict[str, tuple[int, ...]]:
        """For those of the tensors that have a row for each image, the shape of a row."""
        feed = self.feed(x)
        runs = []
        for batch in (feed.batches(x[:1].cpu())[0], feed.batches(x[:2].cpu())[0]):
            values = self.sessions.run_once(feed.as_input(batch), tensors)
            runs.append({name: value.shape for name, value in values.items() if _has_rows(value, len(batch))})
        self.sessions.close(tensors)

        return {name: tuple(shape[1:]) for name, shape in runs[0].items() if name in runs[1]}


def _has_rows(value: Tensor, n_images: int) -> bool:
    return value.ndim >= 2 and len(value) == n_images


def _trial_images(x: Tensor) -> Tensor:
    """The same for every batch of this shape, so that what they decide is too. Their contrasts differ."""
    noise = torch.rand(2, *x.shape[1:], generator=generator("trial"))
    return noise * torch.tensor([0.5, 1.0]).view(2, 1, 1, 1)


def _difference(outputs: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    """The largest over ``outputs`` of the root mean square difference, as a share of the spread."""
    shares = []
    for name, value in outputs.items():
        if value.shape != expected[name].shape:
            return torch.inf

        if value.numel():
            spread = expected[name].std(correction=0) + 0.01 * expected[name].abs().mean() + 1e-12
            shares.append((value - expected[name]).square().mean().sqrt() / spread)

    return float(torch.stack(shares).max()) if shares else torch.inf
