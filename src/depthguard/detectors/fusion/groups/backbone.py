"""Backbone signals: what a general network, trained on the reference, makes of the label.

Its disagreement alone does not tell an attack, since the model's honest mistakes disagree too. It does tell
that the answer is wrong.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from depthguard.attacks.problem import margin
from depthguard.cache import Work
from depthguard.detectors.base import FitContext
from depthguard.detectors.fusion.groups.base import Observation, SignalGroup
from depthguard.detectors.fusion.groups.witness import opinion_signals
from depthguard.detectors.fusion.setup import Setup, model_digest
from depthguard.detectors.fusion.witness_training import fine_tune, training_steps
from depthguard.models.backbones import as_input
from depthguard.models.classifier import Classifier
from depthguard.models.fine_tuned import WeightChange, with_changes
from depthguard.numerics.linear_head import LinearHead

STAGE = "Fitting the witness's head"
MOST_IMAGES = 3000


@dataclass
class Backbone(SignalGroup):
    shape: tuple[int, int, int]  # of its input
    head: LinearHead
    centre: Tensor  # of the reference's features
    directions: Tensor  # from there to each class's mean; zero for a class that the reference lacks
    protected: tuple[int, ...]
    changes: dict[str, WeightChange]  # from the published weights; none if it is frozen

    name = "witness"
    outlives_model = True

    def __post_init__(self) -> None:
        self._tuned: dict[nn.Module, nn.Module] = {}

    @classmethod
    def obstacle(cls, context: FitContext) -> str | None:
        return None if len(context.reference) else "its head needs reference images; give --reference"

    @classmethod
    def fit(cls, setup: Setup) -> Self:
        """On the reference alone, so the witness has seen no image that fits the combiner or calibrates."""
        context = setup.context
        witness = setup.model.witness
        assert witness is not None

        shape = witness.preprocessing.shape
        images = context.reference[:MOST_IMAGES]
        labels = images.y.to(witness.device)
        n_classes = context.profile.n_classes

        def measure() -> Work:
            return {"features": images.map(lambda x: witness(as_input(x, shape)), context.classifier, STAGE)}

        cache = setup.cache.keyed(model_digest(witness))
        features = cache.remember("backbone", measure)["features"].to(witness.device)
        steps = training_steps(setup, images)

        def train() -> Work:
            changes, head = fine_tune(
                setup, images, features, LinearHead.fit(features, labels, n_classes), steps
            )
            factors = {
                f"{side}/{key}": part for key, one in changes.items() for side, part in vars(one).items()
            }
            return {"keys": list(changes), **vars(head), **factors}

        work = cache.keyed(steps, sorted(context.withheld)).remember("witness", train)
        keys = work.pop("keys")
        work = {name: tensor.to(witness.device) for name, tensor in work.items()}
        changes = {key: WeightChange(work[f"left/{key}"], work[f"right/{key}"]) for key in keys}

        # Training holds the features near the frozen ones, so their means still serve.
        centre = features.mean(0)
        sums = F.one_hot(labels, n_classes).T.float() @ (features - centre)
        head = LinearHead(work["weight"], work["bias"])

        return cls(shape, head, centre, F.normalize(sums), context.classifier.protected, changes)

    def tuned(self, witness: Classifier) -> Classifier:
        """The published backbone, as this guard trained it."""
        if not self.changes:
            return witness
        if witness.model not in self._tuned:
            self._tuned = {witness.model: with_changes(witness, self.changes)}

        return witness.replace(backend=replace(witness.backend, module=self._tuned[witness.model]))

    def __call__(self, seen: Observation) -> list[Tensor]:
        """The first signal is the support: the label's margin in the head."""
        assert seen.classifier.witness is not None
        features = self.tuned(seen.classifier.witness)(as_input(seen.x, self.shape))
        logits = seen.classifier.decided(self.head(features))

        belief = logits.log_softmax(1).gather(1, seen.label[:, None])
        gap = seen.logits.amax(1, keepdim=True) - seen.logits.gather(1, logits.argmax(1, keepdim=True))

        nearness = F.normalize(features - self.centre) @ self.directions.T
        own_nearness = nearness.gather(1, seen.label[:, None])

        signals = [*opinion_signals(logits, seen), belief, gap, own_nearness, margin(nearness, seen.label)]
        if self.protected:
            signals.append(logits.log_softmax(1)[:, list(self.protected)].logsumexp(1))

        is_known = self.directions.abs().sum(1).gather(0, seen.label) > 0
        seen.opinions[self.name] = torch.where(is_known[:, None], logits, seen.logits)

        return [torch.column_stack(signals) * is_known[:, None]]

    def describe(self) -> dict[str, Any]:
        return {"witness input": "×".join(map(str, self.shape[1:])), "witness fine-tuned": bool(self.changes)}
