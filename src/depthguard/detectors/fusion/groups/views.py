"""View signals: what becomes of the prediction when the image is mirrored, denoised or slightly warped.

A perturbation is made for exact pixels, and a real object is not. The fit picks views that suit the data: it
mirrors only if the model takes that in its stride, and denoises as hard as the model tolerates.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.attacks.problem import margin
from depthguard.detectors.fusion.groups.base import Observation, SignalGroup
from depthguard.detectors.fusion.groups.witness import centred
from depthguard.detectors.fusion.patches import PatchBasis
from depthguard.detectors.fusion.setup import Setup
from depthguard.models.classifier import Classifier
from depthguard.numerics.fast_paths import fast_path

_TRIAL_IMAGES = 256
_STRENGTHS = (0.32, 0.16, 0.08, 0.056, 0.04, 0.028, 0.02, 0.01)
_TOLERANCE = 0.1  # mirroring may change this many more predictions than a shift does
_FEWEST_CHANGES = 0.03
_SHIFTS = ((1, 1), (1, -1), (-1, 1), (-1, -1), (0, 1), (0, -1), (1, 0), (-1, 0))


@dataclass
class View:
    strength: float  # of the denoising; 0 for none
    warp: Tensor | None  # 2×3, as `affine_grid` takes it

    def __call__(self, x: Tensor, basis: PatchBasis, coefficients: Tensor) -> Tensor:
        if self.strength:
            x = (basis.denoise(coefficients, self.strength, x) + 0.5).clamp(0, 1)

        if self.warp is not None:
            grid = F.affine_grid(self.warp[None], [1, *x.shape[1:]], align_corners=False)
            # As channels of one image, the whole batch shares the work of interpolation.
            flat = x.reshape(1, -1, *x.shape[2:])
            x = F.grid_sample(flat, grid, padding_mode="reflection", align_corners=False).view(x.shape)

        return x

    def describe(self) -> str:
        parts = [f"denoised at {self.strength:g}"] if self.strength else []
        if self.warp is not None:
            parts.append("mirrored" if self.warp[0, 0] < 0 else "warped")
        return " and ".join(parts)


@dataclass
class Views(SignalGroup):
    views: list[View]

    name = "views"

    @classmethod
    def fit(cls, setup: Setup) -> Self:
        """Shifts, angles and zooms are drawn from the guard's key, so they are secret."""
        rng = setup.context.rng("views")
        shifts = cycle(_SHIFTS[i] for i in torch.randperm(len(_SHIFTS), generator=rng))
        changes = _counter_of_changes(setup)

        mirrors = takes_mirrors(setup)
        when_moved = changes(View(0.0, _warp(setup, rng, next(shifts), mirrored=mirrors)))

        allowed = max(when_moved / 2, _FEWEST_CHANGES)
        first = bisect_left(
            _STRENGTHS[:-1], True, key=lambda strength: changes(View(strength, None)) <= allowed
        )
        strength = _STRENGTHS[first]

        # Every other view is mirrored or, where a mirror image is another thing, turned a little.
        views = []
        for i in range(setup.views):
            other = i % 2 == 0
            warp = _warp(setup, rng, next(shifts), mirrored=other and mirrors, turned=other and not mirrors)
            views.append(View(strength if i in (1, 2) or setup.views == 1 else 0.0, warp))

        return cls(views)

    def __call__(self, seen: Observation) -> list[Tensor]:
        """The first signal is the support: the label's margin in the mean of the views' logits."""
        shown = torch.cat([view(seen.x, seen.basis, seen.coefficients) for view in self.views])
        logits = logits_in_batches(shown, seen.classifier).view(len(self.views), *seen.logits.shape)

        seen.opinions[self.name] = logits.mean(0)

        own = centred(seen.logits)
        signals = [margin(logits.mean(0), seen.label)]
        for view in centred(logits):
            support = margin(view, seen.label)
            signals += [
                support,
                support - seen.margin,
                margin(view, view.argmax(1)),
                ((view - own).square().mean(1) + 1e-6).log(),
                F.cosine_similarity(view, own),
            ]

        return signals

    def describe(self) -> dict[str, Any]:
        return {"views": [view.describe() for view in self.views]}


@fast_path
def logits_in_batches(x: Tensor, classifier: Classifier) -> Tensor:
    batches = x.split(classifier.profile(x.shape[1:]).batch_size)
    return torch.cat([classifier(batch) for batch in batches])


def takes_mirrors(setup: Setup) -> bool:
    """Whether a mirror image is the same thing to the model, as a photograph is and a digit is not."""
    changes = _counter_of_changes(setup)
    when_shifted, when_mirrored = (
        changes(View(0.0, _warp(setup, setup.context.rng("mirrors"), _SHIFTS[0], mirrored=mirrored)))
        for mirrored in (False, True)
    )

    return when_mirrored <= when_shifted + _TOLERANCE


def _counter_of_changes(setup: Setup) -> Callable[[View], float]:
    """Gives the share of clean predictions that a view changes."""
    classifier = setup.model
    sample = setup.context.clean[: _TRIAL_IMAGES // (2 if setup.has_large_images else 1)]
    labels = sample.map(lambda x: classifier(x).argmax(1), classifier)

    def changes(view: View) -> float:
        def predict(x: Tensor) -> Tensor:
            return classifier(view(x, setup.basis, setup.basis.analyse(x - 0.5))).argmax(1)

        return float((sample.map(predict, classifier) != labels).float().mean())

    return changes


def _warp(
    setup: Setup, rng: torch.Generator, shift: tuple[int, int], *, mirrored: bool, turned: bool = False
) -> Tensor:
    height, width = setup.context.clean.shape[1:]
    turn, nearness = (2 * torch.rand(2, generator=rng) - 1).tolist()
    angle = math.radians(math.copysign(4, turn) + 2 * turn) if turned else 0.0
    zoom = 0.93 + 0.03 * nearness if turned else 1.0

    cos = zoom * math.cos(angle)
    sin = zoom * math.sin(angle)
    flip = -1 if mirrored else 1
    rows = [[flip * cos, -sin, 2 * shift[0] / width], [flip * sin, cos, 2 * shift[1] / height]]

    return torch.tensor(rows, device=setup.context.classifier.device)
