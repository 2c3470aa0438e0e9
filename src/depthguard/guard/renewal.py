"""Whether a new calibration batch looks like the old one, and what taking it would change.

If both batches are clean and from one source, every order of their pooled scores is as likely. So the tests
are exact, and one or two clean batches in a hundred raise a concern.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.stats import hypergeom, ks_2samp
from torch import Tensor

from depthguard.errors import DepthguardError, warn
from depthguard.guard.fitted import FittedGuard

Concern = Literal["small", "filtered", "contaminated", "shifted"]

_USUAL_RATE = 0.05
_AT_THE_THRESHOLD = 0.01  # significance, shared between the new rate and the usual one
_AT_OTHER_TAILS = 0.004
_THROUGHOUT = 0.001
_WITH_LOST_DETECTION = 0.05
_OTHER_TAILS = (0.1, 0.15, 0.2)  # minimal attacks may score only as high as the most doubtful clean images
_BODY = 0.8  # the old scores under this quantile are those of ordinary images

# Large batches make any difference significant. Smaller ones than these are let through.
_LEAST_EXCESS = 1.5
_LEAST_DISTANCE = 0.1
_LOST_DETECTION = 0.15

# A new batch needs a third of the old one's size, up to the last of these, and each that the old one reached.
_USUAL_SIZES = (19, 99, 999)  # which resolve 5%, 1% and 0.1%
_MISSED_FLAGS = 2  # a batch in which this many were due, and none came, may have been filtered

_CONCERNS = {
    "small": "these are far fewer images than the guard has now, so its rate would be less sure, or its "
    "lowest rates lost",
    "filtered": "the guard flags none of these images, as if they were only those that it had passed, which "
    "would raise its false alarms",
    "contaminated": "too many of these images score high while the rest look as before, as if attacks or "
    "outliers were among them",
    "shifted": "these images score unlike the old calibration images throughout, as if they came from "
    "another source, or from the model's training set",
}


@dataclass(frozen=True)
class Renewal:
    concern: Concern | None
    flagged_before: int  # of the new images, by the old threshold
    still_flagged: int  # of those, by the new one
    detection: tuple[float, float] | None  # of the detector's held-out attacks, before and after

    @property
    def spoils(self) -> bool:
        """Whether the batch makes a worse guard even if all its images are clean."""
        return self.concern in ("small", "filtered")

    @property
    def reason(self) -> str:
        return _CONCERNS[self.concern] if self.concern else ""


def assess_renewal(old: FittedGuard, new: FittedGuard, labels: Tensor) -> Renewal:
    """``new`` and ``labels`` are what ``recalibrate`` made of ``old``."""
    before = old.calibration.thresholds(old.record.fpr)
    after = new.calibration.thresholds(new.record.fpr)

    scores = new.calibration.scores
    was_flagged = scores > before[labels.numpy()]
    is_flagged = scores > after[labels.numpy()]

    detection = None
    lost = 0.0
    attacks = old.detector.attack_scores()
    if attacks is not None and len(attacks):
        detection = (_caught(attacks, before), _caught(attacks, after))
        if old.record.fpr <= new.record.fpr:  # a lower rate is meant to cost detection
            lost = detection[0] - detection[1]

    concern: Concern | None
    if len(scores) < _images_needed(len(old.calibration.scores)):
        concern = "small"
    elif not was_flagged.any() and len(scores) * old.record.fpr >= _MISSED_FLAGS:
        concern = "filtered"
    else:
        concern = compare_scores(old.calibration.scores, scores, new.record.fpr, lost)

    return Renewal(concern, int(was_flagged.sum()), int((was_flagged & is_flagged).sum()), detection)


def check_batch(old: FittedGuard, new: FittedGuard, labels: Tensor, *, force: bool) -> None:
    renewal = assess_renewal(old, new, labels)
    if renewal.concern is None:
        return
    if renewal.spoils and not force:
        raise DepthguardError(f"{renewal.reason}: give a larger, unfiltered sample, or force=True")

    effect = ""
    if renewal.detection is not None:
        effect = ", and detection goes from {:.0%} to {:.0%}".format(*renewal.detection)
    warn(f"{renewal.reason}{effect}: look at the flagged ones before you save this guard")


def compare_scores(old: np.ndarray, new: np.ndarray, fpr: float, lost_detection: float = 0) -> Concern | None:
    """Both are sorted."""
    main_tails = {fpr, _USUAL_RATE}
    significance = dict.fromkeys(_OTHER_TAILS, _AT_OTHER_TAILS)
    significance |= dict.fromkeys(main_tails, _AT_THE_THRESHOLD / len(main_tails))
    if lost_detection >= _LOST_DETECTION:
        significance[fpr] = _WITH_LOST_DETECTION

    has_heavy_tail = any(_tail_p_value(old, new, share) <= level for share, level in significance.items())
    if not has_heavy_tail and not _differ(old, new):
        return None

    cut = np.quantile(old, _BODY)
    body = new[new <= cut]
    has_moved = len(body) < _BODY * len(new) / 2 or _differ(old[old <= cut], body)

    return "contaminated" if has_heavy_tail and not has_moved else "shifted"


def _images_needed(n_old: int) -> int:
    reached = [size for size in _USUAL_SIZES if size <= n_old]
    return max([min(n_old // 3, _USUAL_SIZES[-1]), *reached])


def _tail_p_value(old: np.ndarray, new: np.ndarray, share: float) -> float:
    """The chance that so few old scores reach the top ``share`` of the new ones: a precedence test."""
    n_new = math.ceil(share * len(new))
    n_old = int((old >= new[-n_new]).sum())
    if n_new / len(new) < _LEAST_EXCESS * n_old / len(old):
        return 1.0

    return float(hypergeom.sf(n_new - 1, len(old) + len(new), len(new), n_old + n_new))


def _differ(old: np.ndarray, new: np.ndarray) -> bool:
    test = ks_2samp(old, new, method="asymp")
    return bool(test.pvalue <= _THROUGHOUT and test.statistic >= _LEAST_DISTANCE)


def _caught(attacks: Tensor, thresholds: np.ndarray) -> float:
    """The attacks' classes are not stored, so each class's threshold counts equally."""
    ordered = np.sort(attacks.cpu().numpy())
    return float(1 - np.searchsorted(ordered, thresholds, side="right").mean() / len(ordered))
