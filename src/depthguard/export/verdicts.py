"""What ``check`` does before and after the detector, in a form that can be traced."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from depthguard.data.arrays import SLACK
from depthguard.detectors.base import Detector
from depthguard.guard.calibration import Calibration
from depthguard.guard.fitted import FittedGuard
from depthguard.guard.scorer import finite, second_label
from depthguard.guard.verdicts import TIED, score_scale
from depthguard.models.classifier import Classifier

INPUT = "images"


@dataclass(frozen=True)
class CalibrationTable:
    """A calibration's answers at one rate. Within a class, the p-value is a step function of the score."""

    thresholds: Tensor  # for each class
    tie_widths: Tensor  # a score this near its threshold counts as on it
    rows: Tensor  # of each class, in the two tables below; classes that are calibrated alike share one
    edges: Tensor  # the scores above which the p-value falls, padded with infinity
    p_values: Tensor  # by the number of edges under the score

    @classmethod
    def of(cls, calibration: Calibration, rate: float) -> Self:
        thresholds = calibration.thresholds(rate)
        tie_widths = TIED * score_scale(thresholds, calibration.scores)

        labels = range(1 if calibration.labels is None and not calibration.uneven else calibration.n_classes)
        functions: dict[tuple[bytes, bytes], int] = {}
        steps: list[tuple[np.ndarray, np.ndarray]] = []
        rows = np.zeros(calibration.n_classes, np.int64)
        for label in labels:
            edges, p_values = _steps(calibration, label)
            rows[label] = functions.setdefault((edges.tobytes(), p_values.tobytes()), len(steps))
            if rows[label] == len(steps):
                steps.append((edges, p_values))

        return cls(
            thresholds=torch.from_numpy(thresholds).float(),
            tie_widths=torch.from_numpy(tie_widths).float(),
            rows=torch.from_numpy(rows),
            edges=_padded([edges for edges, _ in steps]),
            p_values=_padded([p_values for _, p_values in steps]),
        )

    def __call__(self, score: Tensor, label: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The score, its p-value, and whether it is flagged."""
        threshold = self.thresholds.gather(0, label)
        is_tied = (score - threshold).abs() <= self.tie_widths.gather(0, label)
        score = torch.where(is_tied, threshold, score)

        row = self.rows.gather(0, label)
        below = (score[:, None] > self.edges.index_select(0, row)).sum(1)
        p_value = self.p_values.flatten().gather(0, row * self.p_values.shape[1] + below)

        return score, p_value, score > threshold


def output_names(guard: FittedGuard, rate: float) -> list[str]:
    """What the guard cannot tell is no output."""
    names = ["label", "score", "p_value", "flagged"]
    if guard.disputes_at(rate):
        names.append("disputed")
    if guard.record.disputes:
        names.append("second_label")

    return names


def verdicts(
    detector: Detector,
    classifier: Classifier,
    table: CalibrationTable,
    dispute_table: CalibrationTable | None,
    images: Tensor,
) -> tuple[Tensor, ...]:
    """In the order of ``output_names``. An image that ``check`` would refuse gets the highest score."""
    # NaN fails both comparisons.
    in_range = (images >= -SLACK) & (images <= 1 + SLACK)
    is_valid = in_range.flatten(1).all(1)
    x = torch.where(images.isnan(), 0, images).clamp(0, 1)

    scored = detector.score(classifier, x)
    label = scored.logits.argmax(1)

    def tested(values: Tensor, against: CalibrationTable) -> tuple[Tensor, Tensor, Tensor]:
        return against(finite(torch.where(is_valid, values, torch.nan), scored.logits), label)

    outputs = [label, *tested(scored.score, table)]
    if scored.dispute is not None and dispute_table is not None:
        outputs.append(tested(scored.dispute, dispute_table)[2])
    if scored.dispute is not None:
        outputs.append(second_label(scored))

    return tuple(outputs)


def _steps(calibration: Calibration, label: int) -> tuple[np.ndarray, np.ndarray]:
    """The p-value changes only just above a calibration score, so its values at those scores tell all."""
    scores = np.append(calibration.scores, np.float32(np.inf))
    p_values = calibration.p_values(scores, np.full(len(scores), label))
    falls = np.flatnonzero(np.diff(p_values))

    return scores[falls], np.append(p_values[falls], p_values[-1])


def _padded(rows: list[np.ndarray]) -> Tensor:
    tensors = [torch.from_numpy(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=torch.inf)
