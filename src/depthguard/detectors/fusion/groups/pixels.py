"""Pixel signals: what a small network of the guard's own makes of the image. The model is not run.

It tells an honest edit from the marks that a render leaves. Given enough small reference images it also
learns their classes, and is then a weak second opinion that no attack was aimed at.
"""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from depthguard.attacks.problem import margin
from depthguard.cache import Work
from depthguard.detectors.base import FitContext
from depthguard.detectors.fusion.groups.base import Observation, SignalGroup
from depthguard.detectors.fusion.pixel_network import PixelNetwork
from depthguard.detectors.fusion.pixel_training import (
    FEWEST_TILES,
    HONEST_KINDS,
    count_tiles,
    train_network,
    training_steps,
)
from depthguard.detectors.fusion.setup import Setup


@dataclass
class Pixels(SignalGroup):
    network: PixelNetwork

    name = "pixels"
    outlives_model = True

    @classmethod
    def obstacle(cls, context: FitContext) -> str | None:
        if count_tiles(context) < FEWEST_TILES:
            return f"it needs {FEWEST_TILES:,} small images, or fewer large ones"

        return None

    @classmethod
    def fit(cls, setup: Setup) -> Self:
        steps = training_steps(setup)

        def train() -> Work:
            network = train_network(setup, steps)
            return {str(index): tensor for index, tensor in enumerate(network.weights + network.biases)}

        kept = setup.cache.keyed(steps, sorted(setup.context.withheld)).remember("network", train)
        device = setup.context.classifier.device
        tensors = [kept[str(index)].to(device).contiguous() for index in range(len(kept))]
        layers = len(tensors) // 2

        return cls(PixelNetwork(tensors[:layers], tensors[layers:]))

    def __call__(self, seen: Observation) -> list[Tensor]:
        changes, classes = self.network(
            seen.x, seen.basis, seen.coefficients, in_bfloat16=seen.classifier.backend.in_bfloat16
        )

        changes = changes.log_softmax(2)
        honest, suspect = changes.tensor_split([len(HONEST_KINDS)], 2)
        odds = suspect.logsumexp(2) - honest.logsumexp(2)

        signals = [odds.mean(1), changes.mean(1)]
        if changes.shape[1] > 1:
            signals += [odds.amax(1), suspect.amax(1)]

        if classes is not None:
            classes = classes.log_softmax(1)
            signals += [classes.gather(1, seen.label[:, None]), margin(classes, seen.label), classes.amax(1)]

        return signals
