"""A check in stages: each costly group of signals is asked only about images that are left in doubt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.detectors.fusion.combiner import Combiner
from depthguard.detectors.fusion.groups.base import Observation, SignalGroup
from depthguard.detectors.fusion.setup import Setup
from depthguard.detectors.fusion.signals import measure
from depthguard.detectors.fusion.training_set import TrainingSet
from depthguard.numerics.fast_paths import fast_path

# How fast the score may rise beyond a cut. Without a jump there, rounding cannot change it by much.
_STEEPNESS = 30.0


@dataclass
class Gate:
    n_groups: int  # before it
    combiner: Combiner  # of their signals, which are the first columns
    cut: float  # its score, over which an image is in doubt

    def score(self, values: Tensor) -> Tensor:
        return self.combiner(values[:, : len(self.combiner.centre)])

    def joined(self, own: Tensor, later: Tensor) -> Tensor:
        """Images in doubt rank above all others, and among themselves by the ``later`` stages' score."""
        excess = own - self.cut
        is_in_doubt = excess > 0

        rise = torch.where(later.isnan(), torch.nan, torch.minimum(_STEEPNESS * excess, F.softplus(later)))
        score = self.cut + torch.where(is_in_doubt, rise, excess)
        if not own.requires_grad:
            return score

        # Any stage can let an attack through, so the surrogate leads down all that ran.
        surrogate = own + torch.where(is_in_doubt, later, 0)
        return score.detach() + (surrogate - surrogate.detach())


@dataclass(frozen=True)
class Stages:
    gates: list[Gate]
    combiner: Combiner  # of all the signals

    @classmethod
    def fit(cls, data: TrainingSet, setup: Setup) -> tuple[Self, Tensor]:
        """Also gives each row's score, from fits that had not seen its source."""
        combiner, scores = Combiner.fit(data, setup, setup.support)

        n_groups = list(data.widths).index("views") if "views" in data.widths else 0
        if setup.doubt is None or not n_groups:
            return cls([], combiner), scores

        earlier, own = Combiner.fit(data.of_first_groups(n_groups), setup, support=0)
        gate = Gate(n_groups, earlier, float(own[data.of_kind("clean")].quantile(1 - setup.doubt)))

        return cls([gate], combiner), gate.joined(own, scores)

    def first_signals(self, groups: Sequence[SignalGroup], seen: Observation) -> list[Tensor]:
        """Those before any gate, which every image gets."""
        return list(measure(groups[: self.gates[0].n_groups if self.gates else None], seen).values())

    def __call__(self, values: Tensor) -> Tensor:
        """The score, from all the signals."""
        score = self.combiner(values)
        for gate in reversed(self.gates):
            score = gate.joined(gate.score(values), score)

        return score

    def score(self, groups: Sequence[SignalGroup], seen: Observation, known: Sequence[Tensor]) -> Tensor:
        """The same, from no more signals than it needs. Those of the first groups are ``known``."""
        end = self.gates[0].n_groups if self.gates else len(groups)
        known = [*known, *measure(groups[len(known) : end], seen).values()]
        if not self.gates:
            return self.combiner(torch.cat(known, 1))

        gate, *later_gates = self.gates
        own = gate.score(torch.cat(known, 1))

        later = torch.zeros_like(own)
        rows = rows_in_doubt(own > gate.cut)
        if rows is not None:
            rest = Stages(later_gates, self.combiner)
            later[rows] = rest.score(groups, seen[rows], [values[rows] for values in known])

        return gate.joined(own, later)


@fast_path
def rows_in_doubt(is_in_doubt: Tensor) -> Tensor | slice | None:
    """Those for the next stage, or None if there are none. Taking all would change no score."""
    return is_in_doubt if is_in_doubt.any() else None
