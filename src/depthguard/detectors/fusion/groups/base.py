"""What a group of signals is, and what it is shown."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor

from depthguard.cache import Cache, digest
from depthguard.data.imageset import ImageSet
from depthguard.detectors.base import FitContext
from depthguard.detectors.fusion.patches import PatchBasis
from depthguard.models.backbones import as_input
from depthguard.models.classifier import Classifier
from depthguard.models.layers import Tap


@dataclass(frozen=True)
class GroupSetup:
    """What the groups of one fit share, and fusion's options for them."""

    context: FitContext
    basis: PatchBasis
    cache: Cache
    views: int
    steps: int
    effort: float


def fit_cache(context: FitContext) -> Cache:
    """Another model or other images get other entries."""
    models = [model_digest(model, context.clean) for model in (context.classifier, context.stand_in) if model]
    images = [context.clean.ids, context.clean.y, context.reference.sources, context.reference.labels]

    cache = Cache(context.cache).keyed(context.key, models, images, *context.classifier.protected)

    return cache if context.earlier is None else cache.keyed(context.earlier)


def model_digest(classifier: Classifier, images: ImageSet) -> str:
    """From its outputs, which also cover its code and its preprocessing."""
    x = images[:8].load(classifier.device)

    return digest(
        classifier(as_input(x, classifier.preprocessing.shape) if classifier.outputs.features else x)
    )


@dataclass(frozen=True)
class Observation:
    """A batch of images, after one pass through the model."""

    classifier: Classifier
    x: Tensor
    logits: Tensor
    label: Tensor
    margin: Tensor  # of the label over the next class
    basis: PatchBasis
    coefficients: Tensor  # of the images, in that basis
    layers: dict[str, Tensor]  # what the groups' taps made of each layer
    gradient: Tensor | None  # of the margin, if a group needs it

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
    def fit(cls, setup: GroupSetup) -> Self:
        return cls()

    def taps(self) -> dict[str, Tap]:
        """The layers that it reads."""
        return {}

    @abstractmethod
    def __call__(self, seen: Observation) -> list[Tensor]:
        """Columns, or blocks of columns, with a row for each image."""

    def describe(self) -> dict[str, Any]:
        return {}
