"""Backbone signals: what a frozen network with a linear head makes of the label.

Its disagreement alone says little, since the model's honest mistakes disagree too. What tells is a model that
is sure of a class which the backbone does not see.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.attacks.problem import margin
from depthguard.detectors.base import FitContext
from depthguard.detectors.fusion.groups.base import GroupSetup, Observation, SignalGroup, model_digest
from depthguard.detectors.fusion.groups.witness import opinion_signals
from depthguard.models.backbones import as_input
from depthguard.numerics.linear_head import LinearHead

STAGE = "Training the witness's head"
MOST_IMAGES = 3000


@dataclass
class Backbone(SignalGroup):
    shape: tuple[int, int, int]  # of its input
    head: LinearHead
    centre: Tensor  # of the reference's features
    directions: Tensor  # from there to each class's mean; zero for a class that the reference lacks
    protected: tuple[int, ...]

    name = "witness"
    outlives_model = True

    @classmethod
    def obstacle(cls, context: FitContext) -> str | None:
        return None if len(context.reference) else "its head needs reference images; give --reference"

    @classmethod
    def fit(cls, setup: GroupSetup) -> Self:
        """On the reference alone, so the head has seen no image that fits the combiner or calibrates."""
        context = setup.context
        witness = context.classifier.witness
        assert witness is not None

        shape = witness.preprocessing.shape
        images = context.reference[:MOST_IMAGES]

        def measure() -> dict[str, Tensor]:
            return {"features": images.map(lambda x: witness(as_input(x, shape)), context.classifier, STAGE)}

        cache = setup.cache.keyed(model_digest(witness, context.clean))
        features = cache.remember("backbone", measure)["features"].to(witness.device)
        labels = images.y.to(witness.device)
        n_classes = context.profile.n_classes

        centre = features.mean(0)
        sums = F.one_hot(labels, n_classes).T.float() @ (features - centre)

        head = LinearHead.fit(features, labels, n_classes)

        return cls(shape, head, centre, F.normalize(sums), context.classifier.protected)

    def __call__(self, seen: Observation) -> list[Tensor]:
        """The first signal is the support: the label's margin in the head."""
        assert seen.classifier.witness is not None
        features = seen.classifier.witness(as_input(seen.x, self.shape))
        logits = self.head(features)

        belief = logits.log_softmax(1).gather(1, seen.label[:, None])
        gap = seen.logits.amax(1, keepdim=True) - seen.logits.gather(1, logits.argmax(1, keepdim=True))

        nearness = F.normalize(features - self.centre) @ self.directions.T
        own_nearness = nearness.gather(1, seen.label[:, None])

        signals = [*opinion_signals(logits, seen), belief, gap, own_nearness, margin(nearness, seen.label)]
        if self.protected:
            signals.append(logits.log_softmax(1)[:, list(self.protected)].logsumexp(1))

        is_known = self.directions.abs().sum(1).gather(0, seen.label) > 0

        return [torch.column_stack(signals) * is_known[:, None]]

    def describe(self) -> dict[str, Any]:
        return {"witness input": "×".join(map(str, self.shape[1:]))}
