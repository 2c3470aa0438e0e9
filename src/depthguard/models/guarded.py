"""A model as its guard sees it: beside its witness, and under its owner's rule for the protected classes."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from depthguard.models.borrowing import borrow
from depthguard.models.classifier import Classifier
from depthguard.models.layers import Tap


@dataclass(frozen=True, init=False, eq=False, repr=False)
class GuardedModel(Classifier):
    """What detectors and attacks are given.

    With a cutoff, the logits are shifted so that the highest is the owner's answer. So every label, margin
    and attack follows the owner's rule, and none has to know of it.
    """

    witness: Classifier | None  # it sees the same pixels, under its own normalisation
    protected: tuple[
        int, ...
    ]  # the classes that attacks must lead out of; with none, any wrong class will do
    cutoff: float | None  # the answer is a protected class when their probabilities sum to this

    def __init__(
        self,
        classifier: Classifier,
        witness: Classifier | None = None,
        protected: tuple[int, ...] = (),
        cutoff: float | None = None,
    ) -> None:
        vars(self).update(vars(classifier), witness=witness, protected=protected, cutoff=cutoff)

    def run(self, x: Tensor, taps: Mapping[str, Tap]) -> tuple[Tensor, dict[str, Any]]:
        logits, tapped = super().run(x, taps)

        return self.decided(logits), tapped

    def in_use(self) -> AbstractContextManager[None]:
        return borrow(self.backend.devices | (self.witness.backend.devices if self.witness else {}))

    @property
    def plain(self) -> Classifier:
        """Without what the guard adds."""
        return Classifier(self.model).replace(
            backend=self.backend, preprocessing=self.preprocessing, outputs=self.outputs
        )

    def decided(self, logits: Tensor) -> Tensor:
        """Each side's best class gets the side's whole probability. The protected side pays the cutoff."""
        return self._shifted(logits, 1)

    def own_logits(self, decided: Tensor) -> Tensor:
        """The inverse of ``decided``."""
        return self._shifted(decided, -1)

    def _shifted(self, logits: Tensor, sign: int) -> Tensor:
        if self.cutoff is None:
            return logits

        def lift(side: Tensor) -> Tensor:
            own = logits.masked_fill(~side, -torch.inf)
            return own.logsumexp(1, keepdim=True) - own.amax(1, keepdim=True)

        is_protected = is_among(torch.arange(logits.shape[1], device=logits.device), self.protected)
        odds = math.log(self.cutoff / (1 - self.cutoff))

        return logits + sign * torch.where(is_protected, lift(is_protected) - odds, lift(~is_protected))


def guarded(classifier: Classifier) -> GuardedModel:
    """A plain classifier has no witness, and protects no class."""
    return cast(GuardedModel, classifier) if hasattr(classifier, "protected") else GuardedModel(classifier)


def is_among(labels: Tensor, classes: Sequence[int]) -> Tensor:
    return (labels[:, None] == labels.new_tensor(classes)).any(1)
