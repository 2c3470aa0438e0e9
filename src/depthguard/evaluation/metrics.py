"""How well scores separate attacked images from clean ones. Every figure is a share, from 0 to 1.

AUPR and accuracy give the two sides equal weight, as AttackDist's balanced test sets do. Otherwise they
would change with the number of images that happened to be attacked.
"""

from typing import Any

import numpy as np
from scipy import stats

_RESAMPLES = 400
_TAILS = (0.025, 0.975)


def separation(clean: np.ndarray, attacked: np.ndarray, seed: int = 0) -> dict[str, Any]:
    """Each threshold-free metric, and under ``intervals`` its 95% percentile bootstrap interval."""
    counts, rng = _counts(clean, attacked), np.random.default_rng(abs(seed))
    # Resampling the images is the same as drawing their counts from a multinomial.
    drawn = _metrics(*(rng.multinomial(side.sum(), side / side.sum(), _RESAMPLES) for side in counts))
    values = {name: float(value) for name, value in _metrics(*counts).items()}
    return values | {"intervals": {name: np.quantile(drawn[name], _TAILS).tolist() for name in drawn}}


def auroc(clean: np.ndarray, attacked: np.ndarray) -> float:
    return float(_metrics(*_counts(clean, attacked))["auroc"])


def roc(clean: np.ndarray, attacked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """False- and true-positive rates at the corners of the curve."""
    fpr, tpr = (np.concatenate([[0], side.cumsum() / side.sum()]) for side in _counts(clean, attacked))
    return fpr, tpr


def share(count: int, of: int) -> dict[str, Any]:
    """A count as a rate. The interval is Clopper and Pearson's: a bootstrap's has no width at 0 or 1."""
    count, of = int(count), int(of)
    low = stats.beta.ppf(_TAILS[0], count, of - count + 1) if count else 0
    high = stats.beta.ppf(_TAILS[1], count + 1, of - count) if count < of else 1
    return {
        "count": count,
        "of": of,
        "rate": count / of if of else None,
        "interval": [float(low), float(high)],
    }


def _counts(clean: np.ndarray, attacked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each side's images at each attacked score and between them, from the highest score down."""
    levels = np.unique(attacked)

    def count(scores: np.ndarray) -> np.ndarray:
        bins = np.searchsorted(levels, scores, "left") + np.searchsorted(levels, scores, "right")
        return np.bincount(bins, minlength=2 * len(levels) + 1)[::-1]

    return count(clean), count(attacked)


def _metrics(clean: np.ndarray, attacked: np.ndarray) -> dict[str, np.ndarray]:
    """Along the last axis, from the output of ``_counts``."""
    n_clean, n_attacked = clean.sum(-1, keepdims=True), attacked.sum(-1, keepdims=True)
    fpr, tpr, gained = clean.cumsum(-1) / n_clean, attacked.cumsum(-1) / n_attacked, attacked / n_attacked

    def fpr_at(level: float) -> np.ndarray:
        return np.where(tpr >= level, fpr, 1).min(-1)

    return {
        "auroc": (attacked * (2 * (n_clean - clean.cumsum(-1)) + clean) / (2 * n_clean)).sum(-1)
        / n_attacked[..., 0],
        "aupr": np.minimum((gained * tpr / np.maximum(tpr + fpr, 1e-300)).sum(-1), 1),
        "fpr_at_95_tpr": fpr_at(0.95),
        "tnr_at_90_tpr": 1 - fpr_at(0.90),
        "tnr_at_99_tpr": 1 - fpr_at(0.99),
        "best_accuracy": ((tpr + 1 - fpr) / 2).max(-1),
    }
