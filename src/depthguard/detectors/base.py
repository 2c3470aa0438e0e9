"""What a detector is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from depthguard.data.imageset import ImageSet
from depthguard.data.uploads import are_photographs
from depthguard.models.classifier import Classifier
from depthguard.models.guarded import GuardedModel
from depthguard.models.profiling import Profile
from depthguard.models.stand_ins import with_stand_in
from depthguard.numerics.noise import generator


@dataclass(frozen=True)
class Feedback:
    """Reviewed images. A file has a row for each of its readings, and they share an id."""

    attacks: ImageSet
    honest: ImageSet


@dataclass(frozen=True)
class FitContext:
    """All that a detector may learn from. The guard builds it, and keeps the calibration images out of it.

    Each set of images is read as it is used. It has ``len``, slices, its labels in ``y``,
    ``batches(classifier)``, which yields float N×C×H×W images on the model's device, and
    ``map(function, classifier)``, which joins what ``function`` makes of those batches.

    Attributes:
        classifier: The model.
        clean: Shuffled images that the model was not trained on.
        reference: Shuffled images that describe each class. Empty unless the detector ``uses_reference``.
        adversarial: The user's successful attacks, if there are any and the detector ``uses_attacks``.
        key: The root of all the detector's randomness.
        withheld: Attack families that the detector must not generate.
        cache: A folder where a long fit may keep work, to resume after a kill; or None.
        stand_in: If the model gives no gradients, a similar one that the user named; or None. Make attacks
            on ``victim``, which uses it. Scores must not depend on it.

    Example:
        >>> logits = context.clean.map(context.classifier, context.classifier)
    """

    classifier: GuardedModel
    clean: ImageSet
    reference: ImageSet
    adversarial: ImageSet | None
    key: int
    withheld: frozenset[str] = frozenset()
    cache: Path | None = None
    stand_in: Classifier | None = None
    # These serve fusion, and may change between releases.
    fpr: float = 0.05
    feedback: Feedback | None = None
    earlier: "Detector | None" = None  # of the same spec, for the same pixels, classes and witness

    @property
    def victim(self) -> GuardedModel:
        """The model, for attacks: with its own outputs, and the gradients of any stand-in."""
        return with_stand_in(self.classifier, self.stand_in)

    @cached_property
    def has_photographs(self) -> bool:
        """Whether the clean images are files that are larger than the model's input."""
        return are_photographs(self.clean, self.classifier)

    @property
    def profile(self) -> Profile:
        """The model's ``n_classes``, and its ``layers``, each with a ``name`` and a ``shape``."""
        return self.classifier.profile(self.clean.shape)

    def rng(self, purpose: str) -> torch.Generator:
        """A CPU generator of the fit's own. Store what is drawn from it, since ``score`` may draw nothing.

        Args:
            purpose: Names the draw. The same purpose gives the same numbers.

        Example:
            >>> directions = torch.randn(64, 100, generator=context.rng("directions"))
        """
        return generator(self.key, purpose)


@dataclass(frozen=True)
class Scored:
    """What a detector makes of a batch of N images.

    Args:
        logits: The model's N×classes logits for the images as they were given.
        score: N values. Higher is more suspicious.
        signals: From ``explain``: under the name of each group of signals, the N values that it added.
        dispute: N values, higher where the model's answer is likelier wrong, on the scale of −log p among
            right answers. Without them, the guard joins the score and the model's margin.
        opinion: The detector's own N×classes logits, from which the second label comes.

    Example:
        >>> logits = classifier(x)
        >>> scored = dg.Scored(logits, -logits.amax(1))
    """

    logits: Tensor
    score: Tensor
    signals: dict[str, Tensor] = field(default_factory=dict)
    dispute: Tensor | None = None
    opinion: Tensor | None = None


class Detector(ABC):
    """A fitted detector: a dataclass whose fields are saved in the guard file.

    A field may be a tensor, a JSON value, or a list, tuple, dict or dataclass of these. A subclass defines
    ``score``, and a classmethod ``fit(context, *, option=default, ...)``, which takes a `FitContext` and
    returns the detector. The keyword-only parameters of ``fit`` are the options of its spec.

    Attributes:
        uses_reference: Whether ``fit`` reads ``context.reference``.
        fewest_per_class: The holdout gives up a part as the reference only if that makes this many images
            for each class.
        uses_attacks: Whether ``fit`` learns from ``context.adversarial``.
        makes_attacks: Whether a training mix of its own is part of the method. It obeys
            ``context.withheld``, and ``compare`` gives it no attacks outside the aware setting.
        uses_witness: Whether it reads ``classifier.witness``, a second model.
        differentiable: Whether ``score`` passes a useful gradient back to an image that asks for one.

    Example:
        >>> @dataclass
        ... class Energy(dg.Detector):
        ...     temperature: float
        ...     uses_reference = False
        ...
        ...     @classmethod
        ...     def fit(cls, context, *, temperature: float = 1.0):
        ...         return cls(temperature)
        ...
        ...     def score(self, classifier, x):
        ...         logits = classifier(x)
        ...         return dg.Scored(logits, -(logits / self.temperature).logsumexp(1))
        >>> dg.register_detector("energy", Energy)
    """

    uses_reference: ClassVar[bool] = True
    fewest_per_class: ClassVar[int] = 0
    uses_attacks: ClassVar[bool] = False
    makes_attacks: ClassVar[bool] = False
    uses_witness: ClassVar[bool] = False
    uses_feedback: ClassVar[bool] = False
    uses_earlier: ClassVar[bool] = False
    differentiable: ClassVar[bool] = True

    fit: ClassVar[Callable[..., Self]]

    @abstractmethod
    def score(self, classifier: Classifier, x: Tensor) -> Scored:
        """Score each image on its own, with no fresh randomness.

        Args:
            classifier: The model that the detector was fitted on.
            x: Float N×C×H×W images in [0, 1], on the model's device. If they require a gradient, the
                score's value stays exact and its gradient is that of a smooth surrogate.

        Example:
            >>> suspicion = detector.score(classifier, x).score
        """

    def explain(self, classifier: Classifier, x: Tensor) -> Scored:
        """As ``score``, with the same arguments, and with ``signals`` filled in if the detector has several.

        Example:
            >>> detector.explain(classifier, x).signals["density"]
        """
        return self.score(classifier, x)

    def first_stage(self) -> "tuple[Detector, float] | None":
        """If it works in stages: the first as a detector, and the score up to which no other stage runs."""
        return None

    def hardest_dispute(self) -> "Detector | None":
        """The test within ``dispute`` that costs an attacker most, as a detector of its own."""
        return None

    def describe(self) -> dict[str, Any]:
        """What was learnt, as JSON values, for ``inspect`` and the report: ``{"bandwidth": 0.4}``."""
        return {}

    def trained_families(self) -> frozenset[str]:
        """The attack families that it learnt from, such as "iterated". "given" stands for the user's files.

        If a detector ``uses_attacks`` and names no family, what it learnt from counts as unknown.
        """
        return frozenset()

    def trained_edits(self) -> frozenset[str]:
        """The honest edits that it learnt from, such as "jpeg" and "noise"."""
        return frozenset()

    def summary(self) -> list[str]:
        """Lines for the user at the end of a fit: ``["Chose 12 of 40 layers."]``."""
        return []

    def attack_scores(self) -> Tensor | None:
        """The scores of attacks that it did not learn from, which show what a new threshold would catch."""
        return None
