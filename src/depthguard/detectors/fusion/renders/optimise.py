"""An attack as an optimiser over a render. Its steps, strength, aim and jitter are drawn at random too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.attacks.problem import log_odds_against, margin
from depthguard.attacks.wrappers import Model
from depthguard.detectors.fusion.renders.render import Render
from depthguard.models.classifier import input_gradient
from depthguard.numerics.filters import gaussian_blur
from depthguard.numerics.norms import TINY, per_row, to_8_bit
from depthguard.numerics.rng import Rng

_WEAKEST = 0.04  # of a render's full strength: about one level


@dataclass(frozen=True)
class Optimiser:
    steps: int
    reach: float  # the strength, as a multiple of what would just fool a linear model
    power: float  # each step follows sign(g) × |g|^power
    momentum: float
    start: float  # the size of the random start
    targeted: bool
    jitter: bool
    blindness: float = 0  # the noise on each gradient, as when it is estimated from queries

    @classmethod
    def draw(cls, rng: Rng, most_steps: int) -> "Optimiser":
        steps = rng.count(2, most_steps) if rng.chance(0.93) else 1
        jitter = steps > 2 and rng.chance(0.65)

        return cls(
            steps=steps,
            reach=rng.log_uniform(1.5, 10) * (2 if jitter else 1),
            power=rng.weighted({0: 5, 0.5: 2, 1: 2}),
            momentum=rng.choice([0.5, 0.9]),
            start=rng.uniform(0.2, 1) if rng.chance(0.25) else 0,
            targeted=steps > 3 and rng.chance(0.2),
            jitter=jitter,
        )

    def blinded(self, rng: Rng) -> "Optimiser":
        """The same, with a poor estimate of the gradient, and the greater strength that this needs."""
        blindness = rng.log_uniform(4, 40)
        reach = rng.log_uniform(1.5, 10) * (1 + blindness / (2 * self.steps**0.5))

        return replace(self, reach=reach, jitter=False, blindness=blindness)

    def attack(self, model: Model, x: Tensor, y: Tensor, renders: Sequence[Render], rng: Rng) -> list[Tensor]:
        """The attacked images, and a weaker and a stronger copy of them that cost no more steps."""
        parameters = [x.new_zeros(len(x), *render.shape) for render in renders]
        velocities = [torch.zeros_like(part) for part in parameters]
        strength = x.new_ones(len(x), 1, 1, 1)
        length = min(2.5 / self.steps, 1.0)
        target = None

        for step in range(self.steps):
            leaves = [part.detach().requires_grad_() for part in parameters]
            image = _rendered(x, renders, leaves, strength)
            logits = model(_jittered(image, rng) if self.jitter and step else image)

            if self.targeted and target is None:
                target = _rival(logits, y, rng)
            loss = log_odds_against(logits, y) if target is None else -log_odds_against(logits, target)
            gradients = torch.autograd.grad(loss.sum(), leaves)

            if step == 0:
                strength = self._strength(margin(logits.detach(), y), gradients)
                parameters = [self.start * (2 * rng.rand(*part.shape) - 1) for part in parameters]

            for i, gradient in enumerate(gradients):
                estimate = _unit(gradient)
                if self.blindness:
                    estimate = estimate + self.blindness * rng.randn(*estimate.shape)

                velocities[i] = self.momentum * velocities[i] + estimate
                parameters[i] = (parameters[i] + length * self._direction(velocities[i])).clamp(-1, 1)

        scales = (1, rng.uniform(0.4, 0.7), rng.uniform(1.3, 2))
        return [to_8_bit(_rendered(x, renders, parameters, (s * strength).clamp_max(1.2))) for s in scales]

    def _strength(self, margins: Tensor, gradients: Sequence[Tensor]) -> Tensor:
        """From the first gradient, so that one recipe suits any render, model and size of image."""
        at_full_strength = sum(gradient.flatten(1).abs().sum(1) for gradient in gradients)
        needed = (margins.clamp_min(0) + margins.abs().mean()) / 2 / (at_full_strength + TINY)

        return (self.reach * needed).clamp(_WEAKEST, 1).view(-1, 1, 1, 1)

    def _direction(self, velocity: Tensor) -> Tensor:
        if self.power == 0:
            return velocity.sign()

        return 0.7 * _unit(velocity.sign() * velocity.abs() ** self.power)


def loss_gradient(model: Model, x: Tensor, y: Tensor) -> Tensor:
    leaf = x.detach().requires_grad_()

    return input_gradient(log_odds_against(model(leaf), y), leaf)


def _rendered(x: Tensor, renders: Sequence[Render], parameters: Sequence[Tensor], strength: Tensor) -> Tensor:
    for render, part in zip(renders, parameters, strict=True):
        x = render(x, part, strength)

    return x


def _rival(logits: Tensor, y: Tensor, rng: Rng) -> Tensor:
    """One of the five likeliest wrong classes."""
    wrong = logits.detach().scatter(1, y[:, None], -torch.inf)

    return wrong.topk(rng.randint(1, min(5, logits.shape[1] - 1))).indices[:, -1]


def _jittered(x: Tensor, rng: Rng) -> Tensor:
    """What an attacker does to make an attack last: shift, mirror, blur or zoom before each step."""
    height, width = x.shape[2:]
    reach = max(min(height, width) // 16, 1)
    padded = F.pad(x, (reach,) * 4, "replicate")
    top = rng.randint(0, 2 * reach)
    left = rng.randint(0, 2 * reach)
    x = padded[..., top : top + height, left : left + width]

    if rng.chance(0.5):
        x = x.flip(3)
    if rng.chance(0.3):
        x = gaussian_blur(x, rng.uniform(0.4, 0.8))
    if rng.chance(0.15):
        x = F.interpolate(x[..., reach:, reach:], (height, width), mode="bilinear")

    return x


def _unit(values: Tensor) -> Tensor:
    """Each row scaled to a root mean square of 1."""
    return values / per_row(values.flatten(1).square().mean(1).sqrt() + TINY, values)
