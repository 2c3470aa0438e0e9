"""How likely the model's answer is wrong, whatever the cause.

Three tests share the disputes of right answers. One is the attack score. One is an ensemble that has learnt
from attacks, edits and honest mistakes alike, and reads only what networks make of the label. An attacker
with the weights steers both almost for free. So the label's margin in the witness is a test of its own,
which nothing can outvote.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from depthguard.detectors.base import Detector, Scored
from depthguard.detectors.fusion.combined_tests import CombinedTests
from depthguard.detectors.fusion.combiner import epochs_for, standardised
from depthguard.detectors.fusion.groups.base import Observation
from depthguard.detectors.fusion.mlp_ensemble import train_ensemble
from depthguard.detectors.fusion.setup import Setup
from depthguard.detectors.fusion.signals import Signals
from depthguard.detectors.fusion.training_set import TrainingSet
from depthguard.models.classifier import Classifier
from depthguard.models.guarded import guarded
from depthguard.numerics.tails import TailProbability

_SHARES = {"score": 0.35, "wrong": 0.35, "support": 0.3}
_TRACES = ("texture", "tones", "pixels")  # groups that tell of a change, and not of the label
_JITTER = 0.5
_TRUST = {"witness": 1.0, "views": 0.1, "model": 0.03}


@dataclass
class Dispute:
    centre: Tensor
    scale: Tensor
    tests: CombinedTests

    @classmethod
    def fit(cls, data: TrainingSet, scores: Tensor, setup: Setup) -> Self | None:
        """``scores`` are each row's attack score, from a fit that had not seen it."""
        values = torch.column_stack([data.values, scores])

        # A reviewer who calls an image honest does not say that its answer is right.
        is_wrong = data.are_wrong & ~data.of_kind("marked honest")
        is_right = ~data.are_wrong & ~data.are_attacks
        usual = is_right & data.of_kind("clean")
        if usual.sum() < 2 or not is_wrong.any():
            return None

        centre = values[usual].mean(0)
        scale = values[usual].std(0) + 0.05 * values[is_right].std(0) + 1e-3
        rows = standardised(values, centre, scale).nan_to_num(0, 0, 0)

        is_attack = data.of_kind("render", "listed", "given", "marked as attacks")
        sides = [usual, is_right & ~usual, is_wrong & is_attack, is_wrong & ~is_attack]
        weights = torch.stack([side / side.sum().clamp_min(1) for side in sides]).sum(0)

        emphasis = torch.ones_like(centre)
        emphasis[[column for group in _TRACES for column in data.columns(group)]] = 0
        rng = setup.context.rng("dispute")
        ensemble, votes = train_ensemble(
            rows * emphasis, is_wrong, weights, data.sources, rng, _JITTER, epochs_for(setup)
        )

        statistics = {"wrong": votes, "score": rows[:, -1]}
        column = next(iter(data.columns("witness")), None)
        if column is not None:
            statistics["support"] = -rows[:, column]

        total = sum(_SHARES[name] for name in statistics)
        shares = {name: _SHARES[name] / total for name in statistics}
        tails = {name: TailProbability.fit(statistic[usual]) for name, statistic in statistics.items()}
        return cls(
            centre,
            scale,
            CombinedTests({"wrong": ensemble.with_inputs_scaled(emphasis)}, column, tails, shares),
        )

    def __call__(self, values: Tensor, score: Tensor) -> Tensor:
        rows = standardised(torch.column_stack([values, score]), self.centre, self.scale)

        return self.tests(rows, score=rows[:, -1])


@dataclass
class SupportTest(Detector):
    """The test of the witness's margin, on its own."""

    witness: Signals
    dispute: Dispute

    def score(self, classifier: Classifier, x: Tensor) -> Scored:
        seen = self.witness.observe(guarded(classifier), x)
        support, *_ = self.witness.groups[0](seen)

        tests = self.dispute.tests
        centre, scale = self.dispute.centre[tests.support], self.dispute.scale[tests.support]
        statistic = -standardised(torch.column_stack([support])[:, 0], centre, scale)

        return Scored(seen.logits, tests.combine({"support": statistic}))


def second_opinion(seen: Observation) -> Tensor:
    """Log-probabilities, from the witness and the views that were measured, and a little from the model."""
    opinions = {"model": seen.logits} | seen.opinions

    return torch.stack([_TRUST[name] * logits.log_softmax(1) for name, logits in opinions.items()]).sum(0)
