"""fusion's tests, each with its own share of the false alarms.

The committee learns from all the training attacks. The specialist learns from the listed ones alone, whose
faint traces the committee would give up for the many renders. An attacker with their weights steers both
almost for free. The support for the label can be raised only by fooling the views or the witness too, so it
sets the price of evasion. Novelty catches what is unlike any training attack.
"""

from dataclasses import dataclass

from torch import Tensor

from depthguard.detectors.fusion.mlp_ensemble import MlpEnsemble
from depthguard.numerics.tails import TailProbability, smallest_p

SHARES = {"committee": 0.75, "specialist": 0.22, "novelty": 0.03}  # of what the support test leaves


@dataclass
class CombinedTests:
    ensembles: dict[str, MlpEnsemble]
    support: int | None  # the column of that signal, if it is tested
    tails: dict[str, TailProbability]
    shares: dict[str, float]

    def __call__(self, rows: Tensor, **others: Tensor) -> Tensor:
        """``others`` are the statistics of any further tests."""
        statistics = {name: ensemble(rows) for name, ensemble in self.ensembles.items()} | others
        if self.support is not None:
            statistics["support"] = -rows[:, self.support]

        return self.combine(statistics)

    def combine(self, statistics: dict[str, Tensor]) -> Tensor:
        return smallest_p(statistics, self.tails, self.shares)
