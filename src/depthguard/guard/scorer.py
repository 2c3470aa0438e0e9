"""What a guard adds to any detector's scores: a dispute score, a second label, and the protected classes."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from depthguard.attacks.problem import margin
from depthguard.data.imageset import ImageSet
from depthguard.detectors.base import Detector, Scored
from depthguard.models.classifier import Classifier
from depthguard.models.guarded import guarded, is_among
from depthguard.numerics.tails import TailProbability, smallest_p

WORST_SCORE = torch.finfo(torch.float32).max  # of an image that breaks the model or the detector
SPARED = torch.finfo(torch.float32).min  # of a protected answer, until the lowest clean score is known

_UNDISPUTED = -10.0  # the dispute score of a protected answer
_MARGINS_SHARE = 0.5
_IMAGES_FOR_TAILS = 128

# In the second opinion, the model's label has a lead up to this dispute score, and a handicap beyond it.
_EVEN_AT = 3.0
_LEAD_FOR_A_UNIT = 1.0

Tails = dict[str, TailProbability]


@dataclass
class Scorer(Detector):
    detector: Detector
    tails: Tails  # of the score and the margin, for a detector that gives no dispute score
    lowest: float  # an answer that is a protected class is no threat, and gets this score

    @property
    def differentiable(self) -> bool:  # type: ignore[override]
        return self.detector.differentiable

    def score(self, classifier: Classifier, x: Tensor) -> Scored:
        return self._completed(self.detector.score(classifier, x), classifier)

    def explain(self, classifier: Classifier, x: Tensor) -> Scored:
        return self._completed(self.detector.explain(classifier, x), classifier)

    def first_stage(self) -> tuple[Detector, float] | None:
        return self.detector.first_stage()

    def hardest_dispute(self) -> Detector | None:
        return self.detector.hardest_dispute()

    def _completed(self, scored: Scored, classifier: Classifier) -> Scored:
        if self.tails:
            shares = {"score": 1 - _MARGINS_SHARE, "margin": _MARGINS_SHARE}
            scored = replace(scored, dispute=smallest_p(_statistics(scored), self.tails, shares))

        protected = guarded(classifier).protected
        if not protected:
            return scored

        is_spared = is_among(scored.logits.argmax(1), protected)
        return replace(
            scored,
            score=scored.score.masked_fill(is_spared, self.lowest),
            signals={name: values.masked_fill(is_spared, 0) for name, values in scored.signals.items()},
            dispute=None if scored.dispute is None else scored.dispute.masked_fill(is_spared, _UNDISPUTED),
        )


def fit_tails(detector: Detector, classifier: Classifier, fitting: ImageSet) -> Tails:
    """Empty for a detector that gives a dispute score itself. The calibration images play no part."""
    found = []
    for x in fitting[:_IMAGES_FOR_TAILS].batches(classifier):
        scored = detector.score(classifier, x)
        if scored.dispute is not None:
            return {}
        found.append(_statistics(scored))

    values = {name: torch.cat([part[name] for part in found]).detach().cpu() for name in found[0]}
    return {name: TailProbability.fit(column.nan_to_num(0, 0, 0)) for name, column in values.items()}


def finite(values: Tensor, logits: Tensor) -> Tensor:
    """An image that breaks the model or the detector gets the highest score, so that it never passes."""
    usable = values.isfinite() & logits.isfinite().all(1)

    return torch.where(usable, values.detach().float(), WORST_SCORE)


def second_label(scored: Scored) -> Tensor:
    """The detector's opinion, or else the model's, in which a disputed label gives way to the next."""
    assert scored.dispute is not None
    opinion = scored.logits if scored.opinion is None else scored.opinion
    is_label = torch.arange(opinion.shape[1], device=opinion.device) == scored.logits.argmax(1, keepdim=True)
    lead = _LEAD_FOR_A_UNIT * (_EVEN_AT - scored.dispute[:, None])

    return torch.where(is_label, opinion + lead, opinion).argmax(1)


def _statistics(scored: Scored) -> dict[str, Tensor]:
    nearness = -(margin(scored.logits, scored.logits.argmax(1)) + 0.02).log()

    return {"score": scored.score.float(), "margin": nearness}
