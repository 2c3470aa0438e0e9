"""From scores to verdicts that depend neither on the batch, nor on how a program reads a file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from depthguard.guard.fitted import FittedGuard
from depthguard.guard.scoring import finite_scores

# A score's rounding changes with the batch. Both are shares of `score_scale`.
_CLOSE = 2e-3  # this near the threshold, an image is scored again on its own
TIED = 1e-5  # and this near it then, it counts as on it
_FLOAT_SHARE = 0.01  # of a score's own size, which limits its precision when the scores are bunched


@dataclass(frozen=True)
class Verdicts:
    """What ``Guard.check`` found: NumPy arrays, with one entry for each image.

    A file with transparency, an orientation tag or several frames can be read in several ways. Its label
    and logits are those of the first frame, upright and without transparency. The rest is that of its most
    suspicious reading.

    Attributes:
        label: The model's prediction.
        score: Higher is more suspicious.
        p_value: The share of clean images that score at least as high. For a per-class guard, that is
            among the images with the same prediction.
        flagged: Whether the p-value is at most the false-alarm rate.
        signals: With ``explain=True``, what each group of signals added to the score.
        class_name: The name of the prediction, if the classifier names its classes.
        confidence: The softmax probability of the prediction, or 0 if the model gave NaN.
        logits: The model's own answer, N×classes, for the pixels that gave the label.

    Example:
        >>> verdicts = guard.check(images)
        >>> trusted = verdicts.label[~verdicts.flagged]
    """

    label: np.ndarray
    score: np.ndarray
    p_value: np.ndarray
    flagged: np.ndarray
    signals: dict[str, np.ndarray] = field(default_factory=dict)
    class_name: np.ndarray | None = None
    confidence: np.ndarray | None = None
    logits: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.label)


def judge(guard: FittedGuard, x: Tensor, rate: float, *, explain: bool) -> Verdicts:
    """The verdicts for one batch, which is on the model's device."""
    calibration = guard.calibration
    logits, score, signals = _score(guard, x, explain=explain)
    label = _array(logits.argmax(1))
    confidence = _array(logits.softmax(1).amax(1).nan_to_num())

    scale = score_scale(score, calibration.scores)
    may_pass = calibration.p_values(score - _CLOSE * scale, label) > rate
    may_be_flagged = calibration.p_values(score + _CLOSE * scale, label) <= rate

    for row in np.flatnonzero(may_pass & may_be_flagged):
        if len(x) > 1:
            _, alone, _ = _score(guard, x[row : row + 1], explain=False)
            score[row] = alone[0]

        threshold = calibration.thresholds(rate)[label[row]]
        if abs(score[row] - threshold) <= TIED * scale[row]:
            score[row] = threshold

    p_value = calibration.p_values(score, label)
    return Verdicts(
        label, score, p_value, p_value <= rate, signals, confidence=confidence, logits=_array(logits)
    )


def join(batches: Sequence[Verdicts]) -> Verdicts:
    """One batch after another."""
    return _combined(batches, np.concatenate)


def take(verdicts: Verdicts, rows: np.ndarray | slice) -> Verdicts:
    return _combined([verdicts], lambda columns: columns[0][rows])


def merge_readings(verdicts: Verdicts, counts: Sequence[int] | np.ndarray) -> Verdicts:
    """One verdict for each image, from rows that hold ``counts`` readings of each in turn.

    The model's answer is the first reading's. All else is that of the most suspicious one.
    """
    if len(counts) == len(verdicts):
        return verdicts

    first = take(verdicts, np.cumsum(counts) - counts)
    worst = take(verdicts, most_suspicious(verdicts, counts))

    return replace(
        first, score=worst.score, p_value=worst.p_value, flagged=worst.flagged, signals=worst.signals
    )


def most_suspicious(verdicts: Verdicts, counts: Sequence[int] | np.ndarray) -> np.ndarray:
    """The row of each image's most suspicious reading."""
    owners = np.repeat(np.arange(len(counts)), counts)

    return np.lexsort((-verdicts.score, verdicts.p_value, owners))[np.cumsum(counts) - counts]


def _combined(batches: Sequence[Verdicts], combine: Callable[[list[np.ndarray]], np.ndarray]) -> Verdicts:
    """``combine`` makes one column of the batches' own."""
    first = batches[0]
    columns: dict[str, Any] = {
        name: combine([getattr(batch, name) for batch in batches])
        for name, values in vars(first).items()
        if isinstance(values, np.ndarray)
    }
    signals = {name: combine([batch.signals[name] for batch in batches]) for name in first.signals}

    return replace(first, **columns, signals=signals)


def _score(
    guard: FittedGuard, x: Tensor, *, explain: bool
) -> tuple[Tensor, np.ndarray, dict[str, np.ndarray]]:
    """The logits, the scores and the signals."""
    run_detector = guard.scorer.explain if explain else guard.scorer.score
    with guard.classifier.in_use():  # a copy made here can take gradients, even under inference_mode
        scored = run_detector(guard.classifier, x.clone())

    signals = {name: _array(values) for name, values in scored.signals.items()}
    return scored.logits, _array(finite_scores(scored)), signals


def score_scale(score: np.ndarray, clean_scores: np.ndarray) -> np.ndarray:
    """How far each score is from a typical clean one."""
    precise = score.astype(np.float64)
    return np.abs(precise - clean_scores[len(clean_scores) // 2]) + _FLOAT_SHARE * np.abs(precise)


def _array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().numpy()
