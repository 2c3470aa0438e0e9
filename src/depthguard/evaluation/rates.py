"""The false-alarm rates of a run, and verdicts at each.

An image gets a verdict at a rate when its conformal p-value is at most that rate, exactly as ``Guard.check``
decides. So the figures are those of a guard that is set to the rate, however it was calibrated.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from depthguard.api.guard import Guard, fitted
from depthguard.evaluation import metrics
from depthguard.evaluation.schema import Count, rate_key
from depthguard.guard.verdicts import Verdicts
from depthguard.numerics.conformal import images_needed

HEADLINE_RATE = 0.01


def rates_of(guard: Guard, asked: Iterable[float]) -> tuple[list[float], dict[str, int]]:
    return split_rates(asked, guard.fpr, len(fitted(guard).record.calibration))


def split_rates(asked: Iterable[float], own: float, n_calibration: int) -> tuple[list[float], dict[str, int]]:
    """The rates that the calibration resolves, highest first, and the images that each other one needs."""
    resolved = []
    unresolved = {}
    for rate in sorted({*asked, HEADLINE_RATE, own}, reverse=True):
        if images_needed(rate) <= n_calibration:
            resolved.append(rate)
        else:
            unresolved[rate_key(rate)] = images_needed(rate)

    return resolved, unresolved


def headline_rate(resolved: Sequence[float]) -> float:
    """1%, or else the lowest rate that is resolved. The guard's own rate always is."""
    return HEADLINE_RATE if HEADLINE_RATE in resolved else min(resolved)


def flagged(verdicts: Verdicts, fpr: float) -> Count:
    return metrics.share_true(verdicts.p_value <= fpr)


def false_alarms(cleans: Sequence[Verdicts], fpr: float) -> Count:
    """The mean over the guards, if several took turns."""
    counts = [(clean.p_value <= fpr).sum() for clean in cleans]

    return metrics.share(round(float(np.mean(counts))), len(cleans[0]))


def p_values(verdicts: Verdicts, which: str) -> np.ndarray:
    """Of "flagged", of "disputed", or for "either" the smaller of the two."""
    if which == "flagged" or verdicts.dispute_p_value is None:
        return verdicts.p_value

    return (
        verdicts.dispute_p_value
        if which == "disputed"
        else np.minimum(verdicts.p_value, verdicts.dispute_p_value)
    )
