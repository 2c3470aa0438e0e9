"""A check in stages: each costly group of signals is asked only about images that are left in doubt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.detectors.fusion.combiner import EPOCHS, Combiner
from depthguard.detectors.fusion.evidence import Evidence
from depthguard.detectors.fusion.groups.base import Observation, SignalGroup
from depthguard.detectors.fusion.signals import measure
from depthguard.numerics.fast_paths import fast_path

# How fast the score may rise beyond a cut. Without a jump there, rounding cannot change it by much.
_STEEPNESS = 30.0

_DOUBTS = (0.1, 0.15, 0.25, 0.35, 0.5)  # the shares of clean images that a fit may send on to the witness
_TRIAL_RATE = 0.02
_MOST_LOST = 0.02  # of the held-out attacks that all the signals catch at that rate

_EPOCHS_ON_PHOTOGRAPHS = 30  # they give fewer examples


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
class Training:
    key: int
    support: float  # that test's share of the false alarms
    # The share of clean images that pass each gate. With None, only the witness has one, at the least share
    # that loses next to nothing.
    doubt: float | None
    on_photographs: bool
    start: "Stages | None" = None  # to fine-tune

    @property
    def epochs(self) -> int:
        return _EPOCHS_ON_PHOTOGRAPHS if self.on_photographs else EPOCHS

    def doubts(self, group: str) -> tuple[float, ...]:
        """The shares to try for a gate before that group."""
        if self.doubt is None:
            # An unknown attack that leaves little texture passes the first signals, and only the views tell.
            return _DOUBTS if group == "witness" else ()

        return (self.doubt,) if group in ("views", "witness") and self.doubt < 1 else ()


@dataclass(frozen=True)
class Stages:
    gates: list[Gate]
    combiner: Combiner  # of all the signals

    @classmethod
    def fit(cls, evidence: Evidence, training: Training) -> tuple[Self, Tensor]:
        """Also gives each row's score, from fits that had not seen its source."""
        start = training.start
        combiner, scores = Combiner.fit(
            evidence, training.key, training.support, training.epochs, start.combiner if start else None
        )

        is_clean = evidence.of_kind("clean")
        is_caught = evidence.are_attacks & (scores > scores[is_clean].quantile(1 - _TRIAL_RATE)).cpu()
        starts = {gate.n_groups: gate.combiner for gate in start.gates} if start else {}

        gates: list[Gate] = []
        for n_groups, name in reversed(list(enumerate(evidence.widths))):
            doubts = training.doubts(name)
            # Without attacks, nothing tells what a gate would lose.
            if not n_groups or not doubts or not (training.doubt or is_caught.any()):
                continue

            before = evidence.of_first_groups(n_groups)
            earlier, own = Combiner.fit(before, training.key, 0, training.epochs, starts.get(n_groups))

            for doubt in doubts:
                gate = Gate(n_groups, earlier, float(own[is_clean].quantile(1 - doubt)))
                if training.doubt or (own[is_caught] <= gate.cut).float().mean() <= _MOST_LOST:
                    gates.insert(0, gate)
                    scores = gate.joined(own, scores)
                    break

        return cls(gates, combiner), scores

    def __call__(self, values: Tensor) -> Tensor:
        """The score, from all the signals."""
        score = self.combiner(values)
        for gate in reversed(self.gates):
            score = gate.joined(gate.score(values), score)

        return score

    def score(self, groups: Sequence[SignalGroup], seen: Observation, known: Sequence[Tensor] = ()) -> Tensor:
        """The same, from no more signals than it needs. Those of the first groups may be ``known``."""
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
