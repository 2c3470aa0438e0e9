"""The sequential test: an e-process on one client's p-values.

Each bet stakes part of its wealth on a p-value at or under some level, at odds that are fair or worse for an
honest client. The t-th query adds 1 / (t (t + 1)) of fresh wealth, which comes to 1 in all. So the wealth,
with what is yet to be added, is a supermartingale, and by Ville's inequality it ever reaches 1/α with a
probability of at most α. Clean queries before an attack cannot bury it: they only shrink the fresh wealth,
and the attack multiplies that. Spread among them thinly enough, odd queries do look honest.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.stats import beta

_LEVELS = np.repeat([0.01, 0.05], 3)
_STAKES = np.tile([0.6, 0.2, 0.05], 2)  # the small ones win when few of the queries are probes
BETS = len(_LEVELS)

# An honest client's images are not a fair sample: they may all be of one class, or from one camera.
_TOLERANCE = 3  # times the level, on top of what the calibration allows

# Of the false marks: for a calibration set that misleads, and for a run of bad luck. Links have the rest.
_CALIBRATION_SHARE = 0.25
_CHANCE_SHARE = 0.25


@dataclass(frozen=True)
class Bets:
    honest_shares: np.ndarray  # the most of an honest client's p-values at or under each bet's level
    goal: float

    @classmethod
    def of(cls, calibration_sizes: tuple[int, ...], false_marks: float) -> Self:
        risk = _CALIBRATION_SHARE * false_marks / (len(set(_LEVELS)) * len(calibration_sizes))

        shares = []
        for level in _LEVELS:
            bound = max(_highest_share(level, size, risk) for size in set(calibration_sizes))
            shares.append(min(bound + _TOLERANCE * level, 1))

        return cls(np.array(shares), 1 / (_CHANCE_SHARE * false_marks))

    def play(self, wealth: np.ndarray, turn: int, p_value: float, *, may_win: bool) -> np.ndarray:
        """The wealth of each bet after the client's ``turn``-th query, counting from 1."""
        factors = 1 - _STAKES + _STAKES * (p_value <= _LEVELS) / self.honest_shares
        if not may_win:
            factors = np.minimum(factors, 1)

        return (wealth + 1 / (turn * (turn + 1))) * factors

    def is_won(self, wealth: np.ndarray) -> bool:
        return bool(wealth.sum() >= BETS * self.goal)


def _highest_share(level: float, n_scores: int, risk: float) -> float:
    """Given the calibration scores, the share of p-values at or under k / (n + 1) is Beta(k, n + 1 − k)."""
    k = math.floor(level * (n_scores + 1) + 1e-9)
    return float(beta.isf(risk, k, n_scores + 1 - k)) if k else 0.0
