"""What an adaptive attack is up against: a model, and scores that must stay under their thresholds."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from depthguard.api.guard import Guard, fitted
from depthguard.attacks.direction import merged_logits
from depthguard.attacks.problem import CLEARANCE, margin
from depthguard.detectors.base import Detector, Scored
from depthguard.guard.calibration import Calibration
from depthguard.models.gradients import input_gradient, with_gradient_of
from depthguard.models.guarded import GuardedModel

# An attack must pass the threshold by this share of `spread`, so that float rounding cannot undo it.
HEADROOM = 2e-3
_DISPUTE_SPREAD = 1.5  # of right answers, on the scale of −log p
_SHARPNESS = 4.0  # of the smooth maximum over the two verdicts


@dataclass(frozen=True)
class Defence:
    """With no detector, this is the bare model. Its logits and labels have the protected classes merged."""

    classifier: GuardedModel  # with any witness, so a score's gradient goes through that too
    detector: Detector | None
    thresholds: Tensor  # for each predicted class
    spread: float  # of clean scores, so that one attack suits every detector's units
    dispute_threshold: float | None = None  # None if only flags count

    @classmethod
    def of(cls, guard: Guard, *, fpr: float | None = None, aim: float | None = None) -> "Defence":
        """``fpr`` replaces the guard's. ``aim`` lowers each threshold to that quantile of its scores."""
        parts = fitted(guard)
        rate = guard.fpr if fpr is None else fpr

        def lowered(calibration: Calibration) -> np.ndarray:
            thresholds = calibration.thresholds(rate)
            if aim is None:
                return thresholds

            aims = [np.quantile(calibration.group(label).scores, aim) for label in range(len(thresholds))]
            return np.minimum(thresholds, aims)

        low, high = np.quantile(parts.calibration.scores.astype(float), [0.05, 0.95])
        spread = float(high - low) / 2 or 1.0

        thresholds = torch.tensor(
            lowered(parts.calibration), dtype=torch.float32, device=parts.classifier.device
        )
        disputes = parts.disputes_at(rate)

        return cls(
            parts.classifier,
            parts.scorer,
            thresholds,
            spread,
            float(lowered(disputes)[0]) if disputes else None,
        )

    @property
    def bare(self) -> "Defence":
        return replace(self, detector=None)

    @property
    def parts(self) -> list["Defence"]:
        """Simpler defences, whose evasions are good places to start from."""
        if self.detector is None:
            return []

        parts = []
        # What passes a first stage is never shown to the later ones.
        if stage := self.detector.first_stage():
            thresholds = self.thresholds.clamp_max(stage[1])
            parts.append(replace(self, detector=stage[0], thresholds=thresholds, dispute_threshold=None))

        # The hardest test, without the signals whose steep gradients would drown its own.
        if self.dispute_threshold is not None and (test := self.detector.hardest_dispute()):
            thresholds = torch.full_like(self.thresholds, self.dispute_threshold)
            parts.append(Defence(self.classifier, test, thresholds, _DISPUTE_SPREAD))

        return parts

    @property
    def n_classes(self) -> int:
        return len(self.thresholds)

    @property
    def differentiable(self) -> bool:
        return self.detector is None or self.detector.differentiable

    def look(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and each score's excess over its threshold. A negative excess passes."""
        logits = []
        excesses = []

        for batch in x.detach().split(self._batch_size(x)):
            if self.detector is None:
                logits.append(self.classifier(batch))
                excesses.append(batch.new_full((len(batch),), -1.0))
            else:
                scored = self.detector.score(self.classifier, batch)
                logits.append(scored.logits)
                excesses.append(self.excess(scored).detach())

        return merged_logits(torch.cat(logits), self.classifier.protected), torch.cat(excesses)

    def standing(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The margin of ``y``, and the excess where the label is wrong; elsewhere that is infinite."""
        logits, excess = self.bare.look(x)
        margins = margin(logits, y)
        fooled = margins < -CLEARANCE

        rows = fooled.nonzero()[:, 0]
        if self.detector is not None and len(rows):
            excess[rows] = self.look(x[rows])[1]

        return margins, torch.where(fooled, excess, torch.inf)

    def margin_gradient(self, x: Tensor, y: Tensor, rival: Tensor) -> tuple[Tensor, Tensor]:
        """The margin of ``y``, and the gradient to descend towards ``rival`` (−1: the best other class)."""
        batch_size = self._batch_size(x)
        batches = zip(x.detach().split(batch_size), y.split(batch_size), rival.split(batch_size), strict=True)
        margins = []
        gradients = []

        for batch, label, target in batches:
            logits = merged_logits(self.classifier(batch.requires_grad_()), self.classifier.protected)
            untargeted = margin(logits, label)
            targeted = -margin(logits, target.clamp_min(0))

            margins.append(untargeted.detach())
            gradients.append(input_gradient(torch.where(target < 0, untargeted, targeted), batch))

        return torch.cat(margins), torch.cat(gradients).nan_to_num(0, 0, 0)

    def score_gradient(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The excess and its gradient, which is zero where the detector gives none."""
        if self.detector is None:
            return x.new_full((len(x),), -1.0), torch.zeros_like(x)
        if not self.detector.differentiable:
            return self.look(x)[1], torch.zeros_like(x)

        excesses = []
        gradients = []
        for batch in x.detach().split(self._batch_size(x)):
            scored = self.detector.score(self.classifier, batch.requires_grad_())
            excess = self.excess(scored)
            excesses.append(excess.detach())

            if scored.score.requires_grad:
                gradients.append(input_gradient(excess, batch))
            else:
                gradients.append(torch.zeros_like(batch))

        return torch.cat(excesses), torch.cat(gradients).nan_to_num(0, 0, 0)

    def excess(self, scored: Scored) -> Tensor:
        """Of whichever verdict is nearer. The gradient leads down both.

        The threshold is that of the predicted class. In a near tie, the stricter class counts.
        """
        logits = scored.logits.detach()
        may_be_predicted = logits >= logits.amax(1, keepdim=True) - CLEARANCE
        threshold = torch.where(may_be_predicted, self.thresholds, torch.inf).amin(1)

        excess = (scored.score.float() - threshold) / self.spread
        if self.dispute_threshold is not None and scored.dispute is not None:
            both = torch.stack([excess, (scored.dispute - self.dispute_threshold) / _DISPUTE_SPREAD])
            excess = with_gradient_of(both.detach().amax(0), (_SHARPNESS * both).logsumexp(0) / _SHARPNESS)

        return (excess + HEADROOM).nan_to_num(torch.inf, torch.inf, torch.inf)  # the guard stops all of these

    def _batch_size(self, x: Tensor) -> int:
        return self.classifier.profile(x.shape[1:]).batch_size
