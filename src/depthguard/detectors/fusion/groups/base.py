"""What a group of signals is, and what it is shown."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from torch import Tensor

from depthguard.detectors.base import FitContext
from depthguard.detectors.fusion.patches import PatchBasis
from depthguard.detectors.fusion.setup import Setup
from depthguard.models.guarded import GuardedModel
from depthguard.models.layers import Tap


@dataclass(frozen=True)
class Observation:
    """A batch of images, after one pass through the model."""

    classifier: GuardedModel
    x: Tensor
    logits: Tensor
    label: Tensor
    margin: Tensor  # of the label over the next class
    basis: PatchBasis
    coefficients: Tensor  # of the images, in that basis
    layers: dict[str, Tensor]  # what the groups' taps made of each layer
    gradient: Tensor | None  # of the margin, if a group needs it
    # The logits of each second opinion, as the groups that give one are measured.
    opinions: dict[str, Tensor] = field(default_factory=dict)

    def __getitem__(self, rows: Tensor | slice) -> "Observation":
        """For a later stage, which reads neither layers nor gradients."""
        x, logits, label, margin, coefficients = (
            values[rows] for values in (self.x, self.logits, self.label, self.margin, self.coefficients)
        )

        return Observation(self.classifier, x, logits, label, margin, self.basis, coefficients, {}, None)


class SignalGroup(ABC):
    """A dataclass that is saved in the guard file. The same fields must always give the same signals."""

    name: ClassVar[str]
    needs_gradient: ClassVar[bool] = False
    outlives_model: ClassVar[bool] = False  # what it learns at length holds for other weights too

    @classmethod
    def obstacle(cls, context: FitContext) -> str | None:
        """Why the group cannot be measured here, if it cannot."""
        return None

    @classmethod
    def fit(cls, setup: Setup) -> Self:
        return cls()

    def taps(self) -> dict[str, Tap]:
        """The layers that it reads."""
        return {}

    @abstractmethod
    def __call__(self, seen: Observation) -> list[Tensor]:
        """Columns, or blocks of columns, with a row for each image."""

    def describe(self) -> dict[str, Any]:
        return {}
