"""From signals to a score. No model is in sight here.

Without attacks, the score is the signals' novelty among clean and honestly edited images. With them, it
combines several tests, of which novelty is one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from depthguard.detectors.fusion.combined_tests import SHARES, CombinedTests
from depthguard.detectors.fusion.mlp_ensemble import train_ensemble
from depthguard.detectors.fusion.novelty import Novelty
from depthguard.detectors.fusion.setup import Setup
from depthguard.detectors.fusion.training_set import TrainingSet
from depthguard.numerics.noise import generator
from depthguard.numerics.tails import TailProbability

# The power of its importance by which the ensembles scale a signal. The many signals of texture would drown
# the few that also tell of unknown attacks.
_DAMPING = 2 / 3

# The least share of the attacks' weight, or of the honest edits', that goes to what the user gave.
_USERS_SHARES = {"given": 0.25, "marked as attacks": 0.5, "marked honest": 0.25}

_ATTACKS_WEIGHT = 0.5  # against 1 for the clean and the edited images together
_GROUP_WIDTH = 8  # to the novelty score, a wider group counts as this many signals

# What each ensemble learns from, and the noise on its inputs. A few marks would cost the specialist its own.
_ENSEMBLES = {
    "committee": (("render", "listed", "edited", "given", "marked as attacks"), 0.6),
    "specialist": (("listed", "given"), 0.25),
}


@dataclass
class Combiner:
    centre: Tensor
    scale: Tensor
    novelty: Novelty
    tests: CombinedTests | None

    @classmethod
    def fit(cls, data: TrainingSet, setup: Setup, support: float) -> tuple["Combiner", Tensor]:
        """Also gives each row's score, from fits that had not seen its source.

        ``support`` is the support test's share of the false alarms.
        """
        key = setup.context.key
        values = data.values
        sources = data.sources
        clean = data.of_kind("clean")
        ordinary = ~data.are_attacks

        # A signal that hardly varies on clean images must not be magnified without bound.
        centre = values[clean].mean(0)
        scale = values[clean].std(0) + 0.05 * values[ordinary].std(0) + 1e-3
        rows = standardised(values, centre, scale).nan_to_num(0, 0, 0)

        importance = importance_of(data).to(rows)
        novelty, strangeness = Novelty.fit(rows, sources, importance, generator(key, "novelty"), ordinary)
        if ordinary.all():
            return cls(centre, scale, novelty, None), strangeness

        # On photographs, the faint noise that a specialist learns is that of an honest camera.
        has_specialist = data.of_kind("render").any() and not setup.context.has_photographs

        emphasis = importance**_DAMPING
        ensembles = {}
        statistics = {"novelty": strangeness}
        for name, (kinds, jitter) in _ENSEMBLES.items():
            attacked = data.of_kind(*kinds)
            if attacked.any() and (name == "committee" or has_specialist):
                weights = _weights(data, attacked)
                rng = generator(key, name)
                ensemble, votes = train_ensemble(
                    rows * emphasis, attacked, weights, sources, rng, jitter, epochs_for(setup)
                )
                ensembles[name] = ensemble.with_inputs_scaled(emphasis)
                statistics[name] = votes

        total = sum(SHARES[name] for name in statistics)
        shares = {name: (1 - support) * SHARES[name] / total for name in statistics}

        column = support_column(data) if support else None
        if column is not None:
            statistics["support"] = -rows[:, column]
            shares["support"] = support

        tails = {name: TailProbability.fit(statistic[clean]) for name, statistic in statistics.items()}
        tests = CombinedTests(ensembles, column, tails, shares)

        return cls(centre, scale, novelty, tests), tests.combine(statistics)

    def __call__(self, values: Tensor) -> Tensor:
        rows = standardised(values, self.centre, self.scale)
        novelty = self.novelty(rows)
        score = novelty if self.tests is None else self.tests(rows, novelty=novelty)

        # Torch carries NaN this far by itself. Another runtime's maximum or sort may drop it.
        return torch.where(rows.isfinite().all(1), score, torch.nan)


def epochs_for(setup: Setup) -> int:
    """Of an ensemble. Photographs give fewer examples."""
    return 30 if setup.context.has_photographs else 10


def standardised(values: Tensor, centre: Tensor, scale: Tensor) -> Tensor:
    """Linear for a few deviations and logarithmic beyond, so that no one signal drowns the rest."""
    return 2 * torch.asinh((values - centre) / (2 * scale))


def importance_of(data: TrainingSet) -> Tensor:
    widths = data.widths.values()

    return torch.cat([torch.full((width,), min(_GROUP_WIDTH / width, 1) ** 0.5) for width in widths])


def _weights(data: TrainingSet, attacked: Tensor) -> Tensor:
    """How often each row is drawn in training. Attacks outside ``attacked`` never are."""
    clean = data.of_kind("clean")
    honest = _boosted(data, ~data.are_attacks & ~clean)

    return (clean / clean.sum() + honest) / 2 + _ATTACKS_WEIGHT * _boosted(data, attacked)


def _boosted(data: TrainingSet, rows: Tensor) -> Tensor:
    """Weights for these rows that sum to 1."""
    weights = rows.float()
    for kind, share in _USERS_SHARES.items():
        given = rows & data.of_kind(kind)
        boost = share / (1 - share) * weights[~given].sum() / given.sum().clamp_min(1)
        weights[given] = boost.clamp_min(1)

    return weights / weights.sum()


def support_column(data: TrainingSet) -> int | None:
    """The first signal of the witness, or else of the views."""
    return next(chain(data.columns("witness"), data.columns("views")), None)


def shapley_values(
    function: Callable[[Tensor], Tensor], rows: Tensor, usual: Tensor, widths: Sequence[int]
) -> Tensor:
    """groups × N, summing to function(rows) − function(usual). An absent group has its ``usual`` values."""
    count = len(widths)
    group_of = torch.arange(count).repeat_interleave(torch.tensor(widths)).to(rows.device)

    # The bits of a coalition's number say which groups are present.
    worth = [function(rows.where((coalition >> group_of) & 1 > 0, usual)) for coalition in range(2**count)]

    values = rows.new_zeros(count, len(rows))
    for coalition, before in enumerate(worth):
        absent = [group for group in range(count) if not coalition >> group & 1]
        for group in absent:
            weight = 1 / (count * math.comb(count - 1, coalition.bit_count()))
            values[group] += weight * (worth[coalition | 1 << group] - before)

    return values
