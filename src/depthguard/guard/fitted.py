"""What a fit produces. The rest of the package works with this, and users with ``Guard``."""

from dataclasses import dataclass, field
from typing import Self

from torch import Tensor

from depthguard.detectors.base import Detector
from depthguard.errors import warn
from depthguard.guard.calibration import Calibration
from depthguard.guard.scorer import Scorer, Tails
from depthguard.models.backend import Source
from depthguard.models.classifier import Classifier
from depthguard.models.fingerprint import fingerprint, has_fingerprint
from depthguard.models.guarded import GuardedModel
from depthguard.models.outputs import Outputs
from depthguard.models.patterns import answers_alike, pattern_logits
from depthguard.models.preprocessing import Preprocessing
from depthguard.numerics.conformal import check_rate, images_needed


@dataclass
class ModelFacts:
    """What a guard remembers of a model: enough to load it again, and to refuse another."""

    fingerprint: str
    n_classes: int
    classes: tuple[str, ...] | None
    preprocessing: Preprocessing
    source: Source | None
    accuracy: float | None  # on the calibration images, if they had labels
    outputs: Outputs
    patterns: Tensor | None  # the logits of the test patterns

    @classmethod
    def of(cls, classifier: Classifier, accuracy: float | None) -> Self:
        """For a classifier whose input shape and output are settled."""
        profile = classifier.profile(classifier.preprocessing.shape)

        return cls(
            fingerprint=fingerprint(classifier.model),
            n_classes=profile.n_classes,
            classes=classifier.classes,
            preprocessing=classifier.preprocessing,
            source=classifier.backend.source,
            accuracy=accuracy,
            outputs=Outputs(
                profile.output, bool(classifier.outputs.probabilities), classifier.outputs.features
            ),
            patterns=_repeatable_patterns(classifier),
        )

    def describes(self, classifier: Classifier) -> bool:
        """A model is known by what it computes, since a library's upgrade may rename and reorder its weights.

        Where the weights are the same as well, the outputs may differ by more, as on another device.
        """
        has_weights = has_fingerprint(classifier.model, self.fingerprint)
        if self.patterns is None:
            return has_weights

        return answers_alike(classifier, self.patterns, strictly=not has_weights)


def _repeatable_patterns(classifier: Classifier) -> Tensor | None:
    logits = pattern_logits(classifier)
    if not logits.isfinite().all():
        return None

    if not answers_alike(classifier, logits):
        warn(
            "the model gives other outputs each time it sees an image, so verdicts will not repeat: "
            "turn off what is random in it, such as dropout that ignores eval()"
        )
        return None

    return logits


@dataclass
class PerClass:
    """What calibration within each predicted class needs, beside the scores."""

    labels: Tensor  # the predicted class of each calibration score
    fewest: int  # classes with fewer scores than this are pooled


@dataclass
class Disputes:
    """What the second verdict needs, beside the detector."""

    tails: Tails  # see ``Scorer``
    # The sorted dispute scores of the calibration images that the model has right, and of the others.
    # Both are empty if those had no labels.
    right: Tensor
    wrong: Tensor


@dataclass
class Record:
    """All that a guard file holds beside the detector."""

    spec: str
    fpr: float
    seed: int
    model: ModelFacts
    calibration: Tensor  # sorted clean scores
    # The identities of the images in each part: "reference", "fitting", "calibration" and any "adversarial",
    # "feedback" and "earlier", which only the guard before a refit learnt from.
    images: dict[str, Tensor]
    per_class: PerClass | None = None
    witness: ModelFacts | None = None
    likeness: Tensor | None = None  # for a monitor: the sorted `grouping_levels` of clean images
    # By index, the scores of the classes that one threshold would flag too often.
    uneven: dict[str, Tensor] = field(default_factory=dict)
    protected: tuple[int, ...] = ()
    cutoff: float | None = None
    disputes: Disputes | None = None  # a guard of an earlier release has none
    # The sorted scores of calibration images, each read in several ways, as a tagged or transparent file is.
    several_readings: Tensor | None = None

    @property
    def protected_names(self) -> list[str]:
        classes = self.model.classes
        return [classes[index] if classes else str(index) for index in self.protected]


@dataclass(frozen=True)
class FittedGuard:
    classifier: GuardedModel  # reads images as the fit did: always score through this
    detector: Detector
    record: Record

    @property
    def calibration(self) -> Calibration:
        return calibration_of(self.record)

    def checked_rate(self, fpr: float) -> float:
        return check_rate(fpr, len(self.record.calibration))

    @property
    def dispute_calibration(self) -> Calibration | None:
        """None for a guard that cannot tell, since it has no labelled calibration images."""
        disputes = self.record.disputes
        if disputes is None or not len(disputes.right):
            return None

        return Calibration(disputes.right.numpy(), self.record.model.n_classes)

    def disputes_at(self, fpr: float) -> Calibration | None:
        """That calibration, if it has images enough for this rate."""
        calibration = self.dispute_calibration

        return calibration if calibration and len(calibration.scores) >= images_needed(fpr) else None

    @property
    def scorer(self) -> Scorer:
        """Verdicts come from its scores, and not from the bare detector's."""
        disputes = self.record.disputes

        return Scorer(self.detector, disputes.tails if disputes else {}, float(self.record.calibration[0]))


def calibration_of(record: Record) -> Calibration:
    """What turns a score and a predicted class into a p-value."""
    scores = record.calibration.numpy()
    n_classes = record.model.n_classes
    if record.per_class is None:
        uneven = {int(label): own.numpy() for label, own in record.uneven.items()}
        return Calibration(scores, n_classes, uneven=uneven)

    return Calibration(scores, n_classes, record.per_class.labels.numpy(), record.per_class.fewest)
