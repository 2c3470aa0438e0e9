"""From scores to verdicts that depend neither on the batch, nor on how a program reads a file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor

from depthguard.data.batch import Batch
from depthguard.detectors.base import Scored
from depthguard.guard.calibration import Calibration, at_least_within
from depthguard.guard.fitted import FittedGuard
from depthguard.guard.scorer import finite, second_label

# A score's rounding changes with the batch. Both are shares of `score_scale`.
_CLOSE = 2e-3  # this near the threshold, an image is scored again on its own
TIED = 1e-5  # and this near it then, it counts as on it
_FLOAT_SHARE = 0.01  # of a score's own size, which limits its precision when the scores are bunched


@dataclass(frozen=True)
class Verdicts:
    """What ``Guard.check`` found: NumPy arrays, with one entry for each image.

    A file with transparency, an orientation tag or several frames can be read in several ways. Its score,
    p-value, flag and signals are those of its most suspicious reading. The rest is about the model's answer
    for the first frame, upright and without transparency.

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
        disputed: Whether the label is probably wrong, whatever the cause. None if the guard cannot tell.
        dispute_p_value: The share of right answers on clean images that look at least as wrong.
        second_label: The guard's own best answer. None for a guard of an earlier release.
        second_class_name: Its name, if the classifier names its classes.

    Example:
        >>> verdicts = guard.check(images)
        >>> trusted = verdicts.label[~verdicts.flagged & ~verdicts.disputed]
    """

    label: np.ndarray
    score: np.ndarray
    p_value: np.ndarray
    flagged: np.ndarray
    signals: dict[str, np.ndarray] = field(default_factory=dict)
    class_name: np.ndarray | None = None
    confidence: np.ndarray | None = None
    logits: np.ndarray | None = None
    disputed: np.ndarray | None = None
    dispute_p_value: np.ndarray | None = None
    second_label: np.ndarray | None = None
    second_class_name: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.label)


def passes(verdicts: Verdicts) -> np.ndarray:
    """Which images get neither verdict."""
    return ~verdicts.flagged if verdicts.disputed is None else ~verdicts.flagged & ~verdicts.disputed


def judge(guard: FittedGuard, x: Tensor, rate: float, *, explain: bool = False) -> Verdicts:
    """The verdicts for images with one reading each."""
    if not len(x):
        return Verdicts(np.empty(0, int), np.empty(0), np.empty(0), np.empty(0, bool))

    size = guard.classifier.profile(x.shape[1:]).batch_size

    return join([_judge(guard, part.to(guard.classifier.device), rate, explain) for part in x.split(size)])


def merge_readings(
    guard: FittedGuard, readings: Verdicts, batch: Batch, rate: float
) -> tuple[Verdicts, np.ndarray]:
    """One verdict for each input, and the row of its most suspicious reading."""
    counts = batch.counts
    if len(counts) == len(readings):
        return readings, batch.firsts

    owners = np.repeat(np.arange(len(counts)), counts)
    worst_rows = np.lexsort((-readings.score, readings.p_value, owners))[batch.firsts]
    worst = take(readings, worst_rows)

    p_value = worst.p_value
    if (several := guard.record.several_readings) is not None:
        p_value = np.where(counts > 1, at_least_within(several.numpy(), worst.score, p_value), p_value)
    flagged = p_value <= rate

    # A protected answer is never flagged, and yet must not shield another reading. That one answers then.
    is_shielding = flagged & np.isin(readings.label[batch.firsts], guard.record.protected)
    answer = take(readings, np.where(is_shielding, worst_rows, batch.firsts))

    return replace(
        answer, score=worst.score, p_value=p_value, flagged=flagged, signals=worst.signals
    ), worst_rows


def join(batches: Sequence[Verdicts]) -> Verdicts:
    """One batch after another."""
    return batches[0] if len(batches) == 1 else _combined(batches, np.concatenate)


def take(verdicts: Verdicts, rows: np.ndarray | slice) -> Verdicts:
    return _combined([verdicts], lambda columns: columns[0][rows])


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


def _judge(guard: FittedGuard, x: Tensor, rate: float, explain: bool) -> Verdicts:
    classifier = guard.classifier

    def run(images: Tensor, explain: bool = False) -> Scored:
        with classifier.in_use():  # a copy made here can take gradients, even under inference_mode
            return (guard.scorer.explain if explain else guard.scorer.score)(classifier, images.clone())

    scored = run(x, explain)
    label = _array(scored.logits.argmax(1))
    logits = classifier.own_logits(scored.logits)

    def test(calibration: Calibration, field: str) -> tuple[np.ndarray, np.ndarray]:
        """The scores in that field of ``Scored``, and their p-values."""

        def scores_of(found: Scored) -> np.ndarray:
            return _array(finite(getattr(found, field), found.logits))

        scores = scores_of(scored)
        scale = score_scale(scores, calibration.scores)
        may_pass = calibration.p_values(scores - _CLOSE * scale, label) > rate
        may_fail = calibration.p_values(scores + _CLOSE * scale, label) <= rate

        for row in np.flatnonzero(may_pass & may_fail):
            if len(x) > 1:
                scores[row] = scores_of(run(x[row : row + 1]))[0]

            threshold = calibration.thresholds(rate)[label[row]]
            if abs(scores[row] - threshold) <= TIED * scale[row]:
                scores[row] = threshold

        return scores, calibration.p_values(scores, label)

    score, p_value = test(guard.calibration, "score")
    disputes = guard.dispute_calibration
    dispute_p_value = None if disputes is None else test(disputes, "dispute")[1]

    second = None if scored.dispute is None else _array(second_label(scored))
    names = np.array(classifier.classes, object) if classifier.classes else None

    return Verdicts(
        label,
        score,
        p_value,
        flagged=p_value <= rate,
        signals={name: _array(values) for name, values in scored.signals.items()},
        class_name=None if names is None else names[label],
        confidence=_array(
            logits.softmax(1).gather(1, scored.logits.argmax(1, keepdim=True))[:, 0].nan_to_num()
        ),
        logits=_array(logits),
        disputed=dispute_p_value <= rate if dispute_p_value is not None and guard.disputes_at(rate) else None,
        dispute_p_value=dispute_p_value,
        second_label=second,
        second_class_name=None if names is None or second is None else names[second],
    )


def score_scale(score: np.ndarray, clean_scores: np.ndarray) -> np.ndarray:
    """How far each score is from a typical clean one."""
    precise = score.astype(np.float64)
    return np.abs(precise - clean_scores[len(clean_scores) // 2]) + _FLOAT_SHARE * np.abs(precise)


def _array(values: Tensor) -> np.ndarray:
    return values.detach().cpu().numpy()
