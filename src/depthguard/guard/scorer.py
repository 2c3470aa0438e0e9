"""An image that is predicted as a protected class is no threat, so it gets the lowest clean score."""

from dataclasses import dataclass, replace

from torch import Tensor

from depthguard.attacks.direction import is_among
from depthguard.detectors.base import Detector, Scored
from depthguard.models.classifier import Classifier


@dataclass
class Sparing(Detector):
    """Any detector, with that rule."""

    detector: Detector
    protected: tuple[int, ...]
    lowest: float

    @property
    def differentiable(self) -> bool:  # type: ignore[override]
        return self.detector.differentiable

    def score(self, classifier: Classifier, x: Tensor) -> Scored:
        return self._spared(self.detector.score(classifier, x))

    def explain(self, classifier: Classifier, x: Tensor) -> Scored:
        return self._spared(self.detector.explain(classifier, x))

    def first_stage(self) -> tuple[Detector, float] | None:
        return self.detector.first_stage()

    def _spared(self, scored: Scored) -> Scored:
        is_spared = is_among(scored.logits.argmax(1), self.protected)

        return replace(
            scored,
            score=scored.score.masked_fill(is_spared, self.lowest),
            signals={name: values.masked_fill(is_spared, 0) for name, values in scored.signals.items()},
        )
