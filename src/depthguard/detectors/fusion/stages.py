"""A check in two stages: the views and the witness are asked only about images that are left in doubt."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.detectors.fusion.combiner import Combiner, Training
from depthguard.detectors.fusion.evidence import Evidence
from depthguard.detectors.fusion.groups.base import Observation
from depthguard.detectors.fusion.signals import Signals, measure
from depthguard.numerics.fast_paths import fast_path

# How fast the score may rise beyond the cut. Without a jump there, rounding cannot change it by much.
_STEEPNESS = 30.0


@dataclass
class Gate:
    combiner: Combiner  # of the first stage's signals, which are the first columns
    cut: float  # its score, over which an image is in doubt

    @classmethod
    def fit(cls, evidence: Evidence, key: int, training: Training, doubt: float) -> tuple[Self, Tensor]:
        """``doubt`` is the share of clean images over the cut. Also gives each row's held-out first score."""
        combiner, scores = Combiner.fit(evidence, key, training=training)

        return cls(combiner, float(scores[evidence.of_kind("clean")].quantile(1 - doubt))), scores

    def first_score(self, values: Tensor) -> Tensor:
        return self.combiner(values[:, : len(self.combiner.centre)])

    def joined(self, first: Tensor, second: Tensor) -> Tensor:
        """Images in doubt rank above all others, and among themselves by their ``second`` score."""
        excess = first - self.cut
        is_in_doubt = excess > 0

        rise = torch.where(second.isnan(), torch.nan, torch.minimum(_STEEPNESS * excess, F.softplus(second)))
        score = self.cut + torch.where(is_in_doubt, rise, excess)
        if not first.requires_grad:
            return score

        # Either stage can let an attack through, so the surrogate leads down both.
        surrogate = first + torch.where(is_in_doubt, second, 0)
        return score.detach() + (surrogate - surrogate.detach())


@dataclass(frozen=True)
class Stages:
    """Without a gate, there is one."""

    combiner: Combiner  # of all the signals
    gate: Gate | None

    @classmethod
    def fit(
        cls,
        signals: Signals,
        evidence: Evidence,
        *,
        key: int,
        support: float,
        training: Training,
        doubt: float,
    ) -> tuple[Self, Tensor]:
        """Also gives each row's score, from fits that had not seen its source."""
        combiner, scores = Combiner.fit(evidence, key, support, training)
        if doubt == 1 or signals.n_early in (0, len(signals.groups)):
            return cls(combiner, None), scores

        gate, first = Gate.fit(evidence.of_first_groups(signals.n_early), key, training, doubt)
        return cls(combiner, gate), gate.joined(first, scores)

    def __call__(self, values: Tensor) -> Tensor:
        """The score, from all the signals."""
        second = self.combiner(values)

        return second if self.gate is None else self.gate.joined(self.gate.first_score(values), second)

    def score(self, signals: Signals, seen: Observation) -> Tensor:
        """The same, from no more signals than it needs."""
        if self.gate is None:
            return self.combiner(torch.cat([*measure(signals.groups, seen).values()], 1))

        early = torch.cat([*measure(signals.groups[: signals.n_early], seen).values()], 1)
        first = self.gate.first_score(early)

        second = torch.zeros_like(first)
        rows = rows_in_doubt(first > self.gate.cut)
        if rows is not None:
            late = measure(signals.groups[signals.n_early :], seen[rows])
            second[rows] = self.combiner(torch.cat([early[rows], *late.values()], 1))

        return self.gate.joined(first, second)


@fast_path
def rows_in_doubt(is_in_doubt: Tensor) -> Tensor | slice | None:
    """Those for the second stage, or None if there are none. Taking all would change no score."""
    return is_in_doubt if is_in_doubt.any() else None
