"""From scores to p-values and thresholds: over all the clean images, or within each predicted class.

Within a class, the promise is that of Mondrian conformal prediction (Vovk et al. 2005). A class with too
few calibration images is pooled with others. The pools are formed with the new image counted in its class,
so that they treat it as they treat a calibration image, and the promise stays exact.

The smallest group resolves no rate under one over its size. P-values under that come from all the classes
together, so every rate that the whole calibration resolves can be used, and holds on average over classes.

Without that, all classes share one threshold, except any that it would flag far too often. Such a class's
p-values are raised to half of those within it, so it is flagged at about twice the rate at most.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from scipy.stats import hypergeom

from depthguard.numerics import conformal

_UNEVEN = 2  # times the promised rate
_SIGNIFICANCE = 0.01  # for each class and rate
_USUAL_RATE = 0.05  # at which a small class can show what it cannot at a lower one


@dataclass(frozen=True)
class ClassGroup:
    """The calibration scores that a new image of some class is compared with."""

    scores: np.ndarray  # sorted
    is_pooled: bool
    lowest_rate: float  # that every group resolves


@dataclass(frozen=True)
class Calibration:
    scores: np.ndarray  # of clean images, sorted
    n_classes: int
    labels: np.ndarray | None = None  # the predicted class of each score; None calibrates all classes as one
    fewest: int = 1  # scores that a class needs to stand alone
    uneven: Mapping[int, np.ndarray] = field(default_factory=dict)  # the sorted scores of such classes

    def p_values(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """For new images with these scores and predicted classes."""
        p_values = conformal.p_values(self.scores, scores)
        for label, own in self.uneven.items():
            rows = labels == label
            p_values[rows] = at_least_within(own, scores[rows], p_values[rows], _UNEVEN)

        if self.labels is None:
            return p_values

        for label in np.unique(labels):
            rows = labels == label
            group = self.group(label)
            within = conformal.p_values(group.scores, scores[rows])
            overall = np.minimum(p_values[rows], group.lowest_rate)
            p_values[rows] = np.where(within > group.lowest_rate, within, overall)

        return p_values

    def thresholds(self, fpr: float) -> np.ndarray:
        """For each predicted class, the score above which the p-value is at most ``fpr``."""
        overall = conformal.threshold(self.scores, conformal.check_rate(fpr, len(self.scores)))
        thresholds = np.full(self.n_classes, overall)
        for label, own in self.uneven.items():
            within = conformal.threshold(own, max(_UNEVEN * fpr, 1 / (len(own) + 1)))
            thresholds[label] = max(overall, within)

        if self.labels is None:
            return thresholds

        for label in range(self.n_classes):
            group = self.group(label)
            within = conformal.threshold(group.scores, max(fpr, group.lowest_rate))
            thresholds[label] = within if fpr >= group.lowest_rate else max(within, overall)

        return thresholds

    def group(self, label: int) -> ClassGroup:
        if self.labels is None:
            return ClassGroup(self.scores, True, 1 / (len(self.scores) + 1))

        sizes = np.bincount(self.labels, minlength=self.n_classes)
        sizes[label] += 1
        pooled = _pooled_classes(sizes, self.fewest + 1)

        group_sizes = np.append(sizes[~pooled], sizes[pooled].sum())
        lowest_rate = 1 / int(group_sizes[group_sizes > 0].min())

        members = pooled[self.labels] if pooled[label] else self.labels == label
        return ClassGroup(self.scores[members], bool(pooled[label]), lowest_rate)


def at_least_within(
    own: np.ndarray, scores: np.ndarray, p_values: np.ndarray, times: float = 1
) -> np.ndarray:
    """Raised, so that images like those with the ``own`` scores are flagged ``times`` the rate at most.

    Beyond the highest of those scores, they have nothing to tell.
    """
    within = conformal.p_values(own, scores) / times

    return np.where(scores <= own[-1], np.maximum(p_values, within), p_values)


def _pooled_classes(sizes: np.ndarray, smallest: int) -> np.ndarray:
    """The classes under that size. If they are still too few together, the next rarest class joins them."""
    pooled = sizes < smallest

    if 0 < sizes[pooled].sum() < smallest:
        others = np.flatnonzero(~pooled)
        pooled[others[sizes[others].argmin()]] = True

    return pooled


def uneven_classes(scores: np.ndarray, labels: np.ndarray, fpr: float) -> list[int]:
    """The classes that one threshold flags far too often, by Fisher's exact test against the rest."""
    classes, sizes = np.unique(labels, return_counts=True)
    is_uneven = np.zeros(len(classes), bool)

    for rate in {fpr, max(fpr, _USUAL_RATE)}:
        flagged = scores > conformal.threshold(scores, rate)
        alarms = np.bincount(labels, weights=flagged)[classes]

        by_chance = hypergeom.sf(alarms - 1, len(scores), flagged.sum(), sizes)
        is_uneven |= (by_chance <= _SIGNIFICANCE) & (alarms > _UNEVEN * rate * sizes)

    return classes[is_uneven].tolist()
