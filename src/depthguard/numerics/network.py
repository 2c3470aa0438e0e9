"""A committee of small neural networks that tells two sets of rows apart, kept as plain weights."""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

_MEMBERS = 4
_WIDTH = 48
_BATCH = 256


@dataclass
class Committee:
    weights: list[Tensor]  # for each layer, members × inputs × outputs
    biases: list[Tensor]  # members × 1 × outputs

    def __call__(self, features: Tensor) -> Tensor:
        """The members' mean log odds."""
        return self.votes(features.expand(len(self.weights[0]), -1, -1)).mean(0)

    def votes(self, z: Tensor) -> Tensor:
        """members × N × features to members × N."""
        for depth, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            z = torch.baddbmm(bias, F.silu(z) if depth else z, weight)
        return z[..., 0]


def train_committee(
    features: Tensor,
    positive: Tensor,
    emphasis: Tensor,
    rng: torch.Generator,
    *,
    jitter: float = 0.2,
    decay: float = 0.1,
    epochs: int = 30,
) -> Committee:
    """Logistic loss on standardised features. Rows are drawn in proportion to ``emphasis``.

    Noise of deviation ``jitter`` on the inputs keeps the committee from leaning on fine detail. The work is
    too small for an accelerator, so it runs on the CPU.
    """
    x, y = features.detach().cpu(), positive.float().cpu()
    sizes = (x.shape[1], _WIDTH, _WIDTH, 1)
    weights = [torch.randn(_MEMBERS, a, b, generator=rng) / a**0.5 for a, b in pairwise(sizes)]
    committee = Committee(weights, [torch.zeros(_MEMBERS, 1, width) for width in sizes[1:]])
    parameters = [p.requires_grad_() for p in (*committee.weights, *committee.biases)]
    steps = min(max(epochs * len(x) // _BATCH, 150), 2000)
    optimiser = torch.optim.AdamW(parameters, weight_decay=decay, fused=True)
    draws = torch.multinomial(emphasis.cpu(), steps * _MEMBERS * _BATCH, replacement=True, generator=rng)
    with torch.enable_grad():
        for step, rows in enumerate(draws.view(steps, _MEMBERS, _BATCH)):
            optimiser.param_groups[0]["lr"] = 0.01 * min((step + 1) / 20, 1 - step / steps)
            noisy = x[rows] + jitter * torch.randn(_BATCH, x.shape[1], generator=rng)
            F.binary_cross_entropy_with_logits(committee.votes(noisy), y[rows]).backward()
            optimiser.step()
            optimiser.zero_grad()
    return Committee(*([p.detach().to(features.device) for p in part] for part in vars(committee).values()))
