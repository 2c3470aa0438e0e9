"""How far a row lies from a bank of ordinary ones: the log mean distance to its nearest neighbours."""

from dataclasses import dataclass

import torch
from torch import Tensor

from depthguard.numerics.neighbours import squared_distances

_NEIGHBOURS = 10
_MOST_ROWS = 3000
_RIDGE = 0.05


@dataclass
class Novelty:
    """0 for the median ordinary row, and 1 at the 95th percentile."""

    whitening: Tensor
    bank: Tensor
    median: float
    spread: float

    @classmethod
    def fit(cls, rows: Tensor, sources: Tensor, importance: Tensor, rng: torch.Generator) -> "Novelty":
        """``rows`` are standardised. Columns of low ``importance`` give up their fine detail to the ridge.

        Rows with the same source are near copies, so they do not count as each other's neighbours here.
        """
        variances, axes = torch.linalg.eigh((rows * importance).double().T.cov().cpu())
        whitening = importance[:, None] * (axes / (variances.clamp_min(0) + _RIDGE).sqrt()).to(rows)
        kept = torch.randperm(len(rows), generator=rng)[:_MOST_ROWS]
        bank, sources = rows[kept] @ whitening, sources[kept].to(rows.device)
        squares = squared_distances(bank, bank).masked_fill(sources[:, None] == sources, torch.inf)
        median, high = _log_distance(squares).quantile(rows.new_tensor([0.5, 0.95])).tolist()
        return cls(whitening, bank, median, max(high - median, 1e-3))

    def __call__(self, rows: Tensor) -> Tensor:
        return (
            _log_distance(squared_distances(rows @ self.whitening, self.bank)) - self.median
        ) / self.spread


def _log_distance(squares: Tensor) -> Tensor:
    return squares.topk(_NEIGHBOURS, largest=False).values.clamp_min(1e-6).sqrt().mean(1).log()
