"""Each image's most successful attack: what an attacker gets by trying them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from depthguard.evaluation import metrics
from depthguard.evaluation.guard_scores import Outcome
from depthguard.evaluation.rates import p_values
from depthguard.evaluation.schema import AttackFacts, Count


@dataclass(frozen=True)
class BestAttacks:
    """The arrays have one entry for each image on which some attack fooled the model."""

    n_tried: int
    lowest_score: np.ndarray
    highest_p_value: np.ndarray

    def success(self) -> Count:
        return metrics.share(len(self.lowest_score), self.n_tried)

    def caught(self, fpr: float) -> Count:
        """The fooled images on which every success is flagged."""
        return metrics.share_true(self.highest_p_value <= fpr)

    def passes(self, fpr: float) -> Count:
        """The tried images on which some success is not flagged."""
        return metrics.share((self.highest_p_value > fpr).sum(), self.n_tried)


def best_attacks(
    outcomes: Mapping[str, Outcome], facts: Mapping[str, AttackFacts], which: str = "flagged"
) -> list[BestAttacks]:
    """One for each set of images on which some attack succeeded.

    The user's files may come from other images than the generated attacks. Pooled, each would dilute the
    other, so a figure takes whichever set is worst for the guard.
    """
    found = [_best_on(images, outcomes, which) for images in _sets_of_images(outcomes, facts)]

    return [best for best in found if len(best.lowest_score)]


def most_passed(found: Sequence[BestAttacks], fpr: float) -> BestAttacks | None:
    """The set in which the largest share of images gets past. Of equals, it is the first."""
    return max(found, key=lambda best: metrics.rate_of(best.passes(fpr)), default=None)


def _best_on(images: np.ndarray, outcomes: Mapping[str, Outcome], which: str) -> BestAttacks:
    fooled = np.zeros(len(images), bool)
    lowest_score = np.full(len(images), np.inf)
    highest_p_value = np.zeros(len(images))

    for outcome in outcomes.values():
        if outcome.positives is None:
            continue

        rows = np.isin(outcome.sources, images)
        positions = np.searchsorted(images, outcome.sources[rows])
        fooled[positions] = True
        np.minimum.at(lowest_score, positions, outcome.positives.score[rows])
        np.maximum.at(highest_p_value, positions, p_values(outcome.positives, which)[rows])

    return BestAttacks(len(images), lowest_score[fooled], highest_p_value[fooled])


def _sets_of_images(outcomes: Mapping[str, Outcome], facts: Mapping[str, AttackFacts]) -> list[np.ndarray]:
    """The sorted identities of the clean images of the generated attacks, and then of each of the user's."""
    generated = [outcome.tried for name, outcome in outcomes.items() if facts[name]["spec"]]
    supplied = [outcome.tried for name, outcome in outcomes.items() if not facts[name]["spec"]]

    return [np.unique(tried) for tried in ([np.concatenate(generated)] if generated else []) + supplied]
