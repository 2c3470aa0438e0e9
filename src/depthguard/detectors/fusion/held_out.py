"""What a fit expects to catch, from its own training attacks, each scored by a fit that had not seen it."""

from dataclasses import dataclass
from statistics import mean
from typing import Self

import torch
from torch import Tensor

from depthguard.detectors.fusion.renders.render import family_of
from depthguard.detectors.fusion.training_set import TrainingSet
from depthguard.numerics import conformal

_RATES = (0.05, 0.01)
_FEWEST_ATTACKS = 20  # for a family to have a figure of its own
_MOST_SCORES = 2000


@dataclass
class HeldOut:
    caught: dict[str, dict[str, float]]  # for each false-alarm rate that could be resolved, by family
    scores: Tensor  # of a sample of the attacks

    @classmethod
    def of(cls, data: TrainingSet, scores: Tensor) -> Self:
        """``scores`` has one entry for each row of the data."""
        clean = []
        families: dict[str, list[Tensor]] = {}
        by_part = scores.detach().cpu().split([len(part.values) for part in data.parts])
        for part, part_scores in zip(data.parts, by_part, strict=True):
            if part.kind == "clean":
                clean.append(part_scores)
            elif part.resembles:
                families.setdefault(family_of(part.resembles), []).append(part_scores)

        calibration = torch.cat(clean).sort().values.numpy()
        attacks = _small_ones_pooled({family: torch.cat(parts) for family, parts in families.items()})

        caught = {}
        for rate in _RATES:
            if len(calibration) >= conformal.images_needed(rate):
                caught[f"{rate:.0%}"] = {
                    family: float((conformal.p_values(calibration, found.numpy()) <= rate).mean())
                    for family, found in attacks.items()
                }

        pooled = torch.cat(list(attacks.values()))
        return cls(caught, pooled[:: len(pooled) // _MOST_SCORES + 1].to(scores.device, copy=True))

    def lines(self) -> list[str]:
        lines = []
        for rate, families in self.caught.items():
            weakest = min(families, key=families.__getitem__)
            lines.append(
                f"At {rate} false alarms it catches {mean(families.values()):.0%} of its held-out training "
                f"attacks, as a mean over families. The weakest is {weakest}, at {families[weakest]:.0%}."
            )

        return [*lines, "Other attacks can fare better: `depthguard evaluate --suite broad` tries more."]


def _small_ones_pooled(families: dict[str, Tensor]) -> dict[str, Tensor]:
    small = sorted(name for name, scores in families.items() if len(scores) < _FEWEST_ATTACKS)
    large = {name: scores for name, scores in families.items() if name not in small}
    if not small:
        return large

    return large | {" + ".join(small): torch.cat([families[name] for name in small])}
