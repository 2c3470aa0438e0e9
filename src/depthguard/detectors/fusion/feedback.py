"""What a reviewer's marks change. They train the detector, and are no fair sample of anything."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from depthguard.detectors.fusion.training_set import FEEDBACK, Rows, TrainingSet
from depthguard.numerics import conformal


@dataclass
class FeedbackEffect:
    """For each kind of mark: their number, and those flagged without the marks and with the others."""

    rate: float
    counts: dict[str, tuple[int, int, int]]

    @classmethod
    def of(cls, data: TrainingSet, rate: float, before: Tensor, after: Tensor) -> Self:
        """Both have a score for each row, from a fit that had not seen it."""
        is_clean = data.of_kind("clean")
        rate = max(rate, 1 / (int(is_clean.sum()) + 1))

        def flagged(scores: Tensor, rows: Tensor) -> int:
            scores = scores.detach().cpu()
            p_values = conformal.p_values(scores[is_clean].sort().values.numpy(), scores[rows].numpy())
            return int((p_values <= rate).sum())

        counts = {}
        for kind in FEEDBACK:
            rows = data.of_kind(kind)
            if rows.any():
                counts[kind] = (int(rows.sum()), flagged(before, rows), flagged(after, rows))

        return cls(rate, counts)

    def lines(self) -> list[str]:
        return [
            f"Of {total} images {kind}, each held out in turn, it flags {after} at {self.rate * 100:.2g}% "
            f"false alarms. Without the feedback it flags {before}."
            for kind, (total, before, after) in self.counts.items()
        ]


def most_suspicious_readings(data: TrainingSet, score: Callable[[Tensor], Tensor]) -> TrainingSet:
    """A mark is about a file, and a check goes by the file's most suspicious reading."""

    def chosen(part: Rows) -> Rows:
        scores = score(part.values).cpu()
        files = part.sources.unique()

        return part[torch.stack([scores.where(part.sources == file, -torch.inf).argmax() for file in files])]

    return replace(data, parts=[chosen(part) if part.kind in FEEDBACK else part for part in data.parts])
