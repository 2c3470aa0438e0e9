"""What the parts of one fit of fusion share: the guard's context, the options, and work that is done once."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from depthguard.attacks.problem import margin
from depthguard.attacks.upload import Route
from depthguard.cache import Cache, digest
from depthguard.data.imageset import ImageSet
from depthguard.data.spool import DecodedOnce
from depthguard.data.uploads import Encoder, open_files, working_side
from depthguard.detectors.base import FitContext
from depthguard.detectors.fusion.patches import PatchBasis
from depthguard.models.classifier import Classifier, for_shape
from depthguard.models.guarded import GuardedModel
from depthguard.models.linear_resize import LinearResize
from depthguard.models.patterns import pattern_logits
from depthguard.models.precision import for_training
from depthguard.models.resizing import Size
from depthguard.numerics.rng import Rng


@dataclass(frozen=True)
class Setup:
    context: FitContext
    basis: PatchBasis
    views: int
    steps: int
    effort: float  # 1 is normal
    support: float  # that test's share of the false alarms
    doubt: float | None  # the share of clean images that go on to the views; None for all
    has_gradients: bool  # of the model, or of its stand-in
    _resizes: dict[Size, LinearResize] = field(default_factory=dict)

    @cached_property
    def cache(self) -> Cache:
        """Another model or other images get other entries."""
        context = self.context
        model = context.classifier
        models = [
            model_digest(for_shape(one, context.clean.shape)) for one in (model, context.stand_in) if one
        ]
        images = [context.clean.ids, context.clean.y, context.reference.sources, context.reference.labels]

        return Cache(context.cache).keyed(context.key, models, images, model.protected, model.cutoff)

    @cached_property
    def model(self) -> GuardedModel:
        """The model and its witness at the precision of training, to measure examples."""
        classifier = self.context.classifier
        witness = classifier.witness and for_training(classifier.witness)

        return for_training(classifier).replace(witness=witness)

    @cached_property
    def victim(self) -> GuardedModel:
        """The model at that precision, with the gradients of any stand-in, to make attacks."""
        return for_training(self.context.victim)

    @property
    def has_large_images(self) -> bool:
        """These go with costly models. They also fall in fewer steps."""
        return math.prod(self.context.clean.shape[1:]) > 96**2

    @cached_property
    def right(self) -> ImageSet:
        """The fitting images that the model has right. No other can be attacked."""
        is_right = self._margins > 0

        return self.context.clean[is_right] if is_right.any() else self.context.clean

    @cached_property
    def frail(self) -> ImageSet:
        """The half of those that are nearest to a boundary."""
        is_frail = (self._margins > 0) & (self._margins <= self._margins.median())

        return self.context.clean[is_frail] if is_frail.any() else self.right

    @cached_property
    def _margins(self) -> Tensor:
        clean = self.context.clean

        return margin(clean.map(self.model, self.model).cpu(), clean.y)

    def files(self, images: ImageSet) -> list[Tensor]:
        """Fitting images as a sender holds them: at their own sizes."""
        return self._files(images.rows.tolist())

    def route(self, size: Size, rng: Rng) -> Route:
        """A way from files of this size to the model, through a random encoder."""
        preprocessing = self.context.classifier.preprocessing
        if size not in self._resizes:
            self._resizes[size] = LinearResize.near(preprocessing, size)

        return Route(draw_encoder(rng), preprocessing, self._resizes[size])

    def on_few_images(self, count: int) -> Self:
        """For a trial run, which keeps nothing."""
        context = self.context
        few = replace(context, clean=context.clean[:count], reference=context.reference[:count], cache=None)

        return replace(self, context=few)

    @cached_property
    def _files(self) -> DecodedOnce:
        clean = self.context.clean
        preprocessing = self.context.classifier.preprocessing
        side = working_side(clean.shape)

        return DecodedOnce(
            lambda rows: open_files(replace(clean, rows=torch.tensor(rows)), preprocessing, side)
        )


def draw_encoder(rng: Rng) -> Encoder:
    """Attacks and honest edits draw from the same encoders, so the encoder tells nothing."""
    return Encoder() if rng.chance(0.25) else Encoder(rng.randint(70, 95))


def model_digest(classifier: Classifier) -> str:
    """From its outputs, which also cover its code and its normalisation."""
    return digest(pattern_logits(classifier))
