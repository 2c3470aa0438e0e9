"""An ensemble of small neural networks that tells two sets of rows apart, kept as plain weights."""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

_MEMBERS = 4
_WIDTH = 32
_BATCH = 256
_RATE = 0.01
_FEWEST_STEPS = 150
_MOST_STEPS = 2000


@dataclass
class MlpEnsemble:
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

    def with_inputs_scaled(self, scale: Tensor) -> "MlpEnsemble":
        """The ensemble that gives for ``features`` what this one gives for ``features * scale``."""
        first, *others = self.weights
        return MlpEnsemble([first * scale[:, None], *others], self.biases)


def train_ensemble(
    features: Tensor,
    positive: Tensor,
    weights: Tensor,
    sources: Tensor,
    rng: torch.Generator,
    jitter: float = 0.2,
    epochs: int = 10,
) -> tuple[MlpEnsemble, Tensor]:
    """Logistic loss on standardised features. Rows are drawn in proportion to ``weights``.

    Noise of deviation ``jitter`` on the inputs keeps the members from leaning on fine detail. Each member
    leaves out a different part of the ``sources``, so every row also gets a vote from a member that never saw
    it, which is returned too. The work is too small for an accelerator and runs on the CPU.
    """
    x = features.detach().cpu()
    y = positive.float().cpu()

    sizes = (x.shape[1], _WIDTH, _WIDTH, 1)
    ensemble = MlpEnsemble(
        [torch.randn(_MEMBERS, a, b, generator=rng) / a**0.5 for a, b in pairwise(sizes)],
        [torch.zeros(_MEMBERS, 1, width) for width in sizes[1:]],
    )

    parameters = [parameter.requires_grad_() for parameter in ensemble.weights + ensemble.biases]
    optimiser = torch.optim.AdamW(parameters, weight_decay=0.1, fused=True)

    steps = min(max(epochs * int(weights.count_nonzero()) // _BATCH, _FEWEST_STEPS), _MOST_STEPS)
    absent = sources % _MEMBERS
    chances = weights * (absent != torch.arange(_MEMBERS)[:, None]) + 1e-12
    draws = torch.multinomial(chances, steps * _BATCH, replacement=True, generator=rng)

    with torch.enable_grad():
        for step, rows in enumerate(draws.split(_BATCH, 1)):
            noisy = x[rows] + jitter * torch.randn(_BATCH, x.shape[1], generator=rng)
            F.binary_cross_entropy_with_logits(ensemble.votes(noisy), y[rows]).backward()

            optimiser.param_groups[0]["lr"] = _RATE * min((step + 1) / 20, 1 - step / steps)
            optimiser.step()
            optimiser.zero_grad()

    trained = MlpEnsemble(
        [weight.detach().to(features.device) for weight in ensemble.weights],
        [bias.detach().to(features.device) for bias in ensemble.biases],
    )
    votes = trained.votes(features.expand(_MEMBERS, -1, -1))

    return trained, votes.gather(0, absent[None].to(features.device))[0]
