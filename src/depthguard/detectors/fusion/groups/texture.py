"""Texture signals: the image's energy in each principal component of its patches. No model is run."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from depthguard.detectors.fusion.groups.base import Observation, SignalGroup
from depthguard.detectors.fusion.patches import FLOOR
from depthguard.detectors.fusion.setup import Setup

_MOST_IMAGES = 2500


@dataclass
class Texture(SignalGroup):
    # The energies rise and fall together with how busy a picture is. Whitened, they show the small
    # departures from that pattern which a perturbation makes.
    whitening: Tensor | None

    name = "texture"

    @classmethod
    def fit(cls, setup: Setup) -> Self:
        def measure(x: Tensor) -> Tensor:
            return energies(x, setup.basis.analyse(x - 0.5))

        values = setup.context.clean[:_MOST_IMAGES].map(measure, setup.context.classifier)
        deviation = values.std(0) + 1e-2
        variances, axes = torch.linalg.eigh((values / deviation).cpu().double().T.cov())

        # Few images leave the weakest directions poorly known.
        ridge = 0.01 + (values.shape[1] / len(values)) ** 2
        whitening = (axes / (variances.clamp_min(0) + ridge).sqrt()) @ axes.T

        return cls(whitening.to(values) / deviation[:, None])

    def __call__(self, seen: Observation) -> list[Tensor]:
        values = energies(seen.x, seen.coefficients)
        if self.whitening is None:
            return [values]

        # In double precision, since the large terms of each sum cancel. MPS has none.
        precision = torch.float32 if values.is_mps else torch.float64
        return [values, (values.to(precision) @ self.whitening.to(precision)).float()]


def energies(x: Tensor, coefficients: Tensor) -> Tensor:
    """The mean energy shows strong patterns. The mean log energy shows noise in the flat parts."""
    energy = coefficients.square() + FLOOR

    # Smooth counts of the pixels at either end of the range, which clipping and padding leave behind.
    extremes = torch.stack([(1 + 255 * gap).reciprocal().square().mean((1, 2, 3)) for gap in (x, 1 - x)], 1)

    return torch.cat([energy.mean((2, 3)).log(), energy.log().mean((2, 3)), (extremes + 1e-3).log()], 1)
