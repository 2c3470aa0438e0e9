"""View signals: what becomes of the prediction when the image is mirrored, denoised or slightly warped.

A perturbation is made for exact pixels, and a real object is not. The fit picks views that suit the data: it
mirrors only if the model takes that in its stride, and denoises as hard as the model tolerates.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.attacks.problem import margin
from depthguard.detectors.base import Task
from depthguard.numerics.patches import PatchBasis

_TRIAL_IMAGES = 256
_STRENGTHS = (0.32, 0.16, 0.11, 0.08, 0.056, 0.04, 0.028, 0.02, 0.01)
_TOLERANCE = 0.1  # mirroring may change this many more predictions than a slight warp does
_FEWEST_CHANGES = 0.03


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


def view_signals(seen: Tensor, logits: Tensor, label: Tensor) -> list[Tensor]:
    """``seen`` are the logits of one view."""
    lead, seen, logits = margin(seen, label), _centred(seen), _centred(logits)
    return [
        lead,
        lead - margin(logits, label),
        margin(seen, seen.argmax(1)),
        ((seen - logits).square().mean(1) + 1e-6).log(),
        F.cosine_similarity(seen, logits),
    ]


def choose_views(task: Task, basis: PatchBasis, count: int) -> list[View]:
    """Shifts, angles and zooms are drawn from the guard's key, so they are secret."""
    classifier, sample, rng = task.classifier, task.clean[:_TRIAL_IMAGES], task.rng("views")
    height, width = sample.shape[1:]
    labels = sample.map(lambda x: classifier(x).argmax(1), classifier)

    def changes(view: View) -> float:
        seen = sample.map(lambda x: classifier(view(x, basis, basis.analyse(x - 0.5))).argmax(1), classifier)
        return float((seen != labels).float().mean())

    def warp(mirrored: bool, turned: bool) -> Tensor:
        across, down, way = (torch.randint(2, (3,), generator=rng) * 2 - 1).tolist()
        a, b = torch.rand(2, generator=rng).tolist()
        angle, zoom = (way * math.radians(3 + 4 * a), 0.95 - 0.05 * b) if turned else (0.0, 1.0)
        cos, sin, flip = zoom * math.cos(angle), zoom * math.sin(angle), -1 if mirrored else 1
        rows = [[flip * cos, -sin, 2 * across / width], [flip * sin, cos, 2 * down / height]]
        return torch.tensor(rows, device=classifier.device)

    mirror, slight = View(0.0, warp(True, False)), View(0.0, warp(False, True))
    cost = {"mirror": changes(mirror), "slight": changes(slight)}
    mirrors = cost["mirror"] <= cost["slight"] + _TOLERANCE
    allowed = max(cost["mirror" if mirrors else "slight"], _FEWEST_CHANGES)
    strength = next((s for s in _STRENGTHS if changes(View(s, None)) <= allowed), _STRENGTHS[-1])
    further = [View(strength / 2, warp(mirrors and i % 2 == 1, True)) for i in range(count - 2)]
    return [mirror if mirrors else slight, View(strength, None), *further][:count]


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(1, keepdim=True)
