"""Witness signals: what a second model makes of the label. An attack aimed at one model seldom sways both."""

from dataclasses import dataclass
from typing import Self

import torch.nn.functional as F
from torch import Tensor

from depthguard.attacks.problem import margin
from depthguard.detectors.base import FitContext
from depthguard.detectors.fusion.groups.base import Observation, SignalGroup
from depthguard.detectors.fusion.setup import Setup, model_digest


@dataclass
class Witness(SignalGroup):
    identity: str  # tells one witness's saved work from another's

    name = "witness"

    @classmethod
    def obstacle(cls, context: FitContext) -> str | None:
        return "no witness was given" if context.classifier.witness is None else None

    @classmethod
    def fit(cls, setup: Setup) -> Self:
        witness = setup.context.classifier.witness
        assert witness is not None

        return cls(model_digest(witness))

    def __call__(self, seen: Observation) -> list[Tensor]:
        """The first signal is the support: the label's margin in the witness."""
        assert seen.classifier.witness is not None
        logits = seen.classifier.decided(seen.classifier.witness(seen.x))
        seen.opinions[self.name] = logits

        return opinion_signals(logits, seen)


def opinion_signals(logits: Tensor, seen: Observation) -> list[Tensor]:
    support = margin(logits, seen.label)
    likeness = F.cosine_similarity(centred(logits), centred(seen.logits))

    return [support, support - seen.margin, margin(logits, logits.argmax(1)), likeness]


def centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(-1, keepdim=True)
