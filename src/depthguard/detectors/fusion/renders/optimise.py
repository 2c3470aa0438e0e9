"""An attack as an optimiser over a render. Its steps, strength, aim and jitter are drawn at random too.

Few images share a render, so that a fit meets many. Attacks run side by side, to fill the model's batches.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.attacks.problem import log_odds_against, margin
from depthguard.attacks.wrappers import Model
from depthguard.detectors.fusion.renders.render import Render
from depthguard.models.gradients import input_gradient
from depthguard.numerics.filters import gaussian_blur, random_warp
from depthguard.numerics.norms import TINY, per_row, to_8_bit
from depthguard.numerics.rng import Rng

_WEAKEST = 0.04  # of a render's full strength: about one level


@dataclass(frozen=True)
class Optimiser:
    steps: int
    reach: float  # the strength, as a multiple of what would just fool a linear model
    power: float = 0  # each step follows sign(g) × |g|^power
    momentum: float = 0
    start: float = 0  # the size of the random start
    targeted: bool = False
    # What the attacker does to the image before each step, to make the attack last.
    jitter: Callable[[Tensor, Rng], Tensor] | None = None
    blindness: float = 0  # the noise on each gradient, as when it is estimated from queries

    @classmethod
    def draw(cls, rng: Rng, most_steps: int) -> Self:
        steps = rng.count(2, most_steps) if rng.chance(0.93) else 1
        jitter = rng.choice([_shifted, _warped]) if steps > 2 and rng.chance(0.65) else None

        return cls(
            steps=steps,
            reach=rng.log_uniform(1.5, 10) * (2 if jitter else 1),
            power=rng.weighted({0: 5, 0.5: 2, 1: 2}),
            momentum=rng.choice([0.5, 0.9]),
            start=rng.uniform(0.2, 1) if rng.chance(0.25) else 0,
            targeted=steps > 3 and rng.chance(0.2),
            jitter=jitter,
        )

    def blinded(self, rng: Rng) -> Self:
        """The same, with a poor estimate of the gradient, and the greater strength that this needs."""
        blindness = rng.log_uniform(4, 40)
        reach = rng.log_uniform(1.5, 10) * (1 + blindness / (2 * self.steps**0.5))

        return replace(self, reach=reach, jitter=None, blindness=blindness)

    def direction(self, velocity: Tensor) -> Tensor:
        if self.power == 0:
            return velocity.sign()

        return 0.7 * _unit(velocity.sign() * velocity.abs() ** self.power)


class RenderAttack:
    """One optimiser at work on a few images. ``to_pixels`` takes them to the model, if they are files."""

    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        renders: Sequence[Render],
        optimiser: Optimiser,
        rng: Rng,
        to_pixels: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> None:
        self.x = x
        self.y = y
        self.renders = renders
        self.optimiser = optimiser
        self.rng = rng
        self.to_pixels = to_pixels

        self.step = 0
        self.parameters = [x.new_zeros(len(x), *render.shape, requires_grad=True) for render in renders]
        self.velocities = [torch.zeros_like(part) for part in self.parameters]
        self.strength = x.new_ones(len(x), 1, 1, 1)
        self.target: Tensor | None = None

    def result(self, scale: float | Tensor = 1) -> Tensor:
        """The attacked images. A weaker or a stronger copy costs no more steps."""
        with torch.no_grad():
            return to_8_bit(self._rendered((scale * self.strength).clamp_max(1.2)))

    def shown(self) -> Tensor:
        """What the model sees at this step."""
        pixels = self.to_pixels(self._rendered(self.strength))
        jitter = self.optimiser.jitter

        return jitter(pixels, self.rng) if jitter and self.step else pixels

    def loss(self, logits: Tensor) -> Tensor:
        if self.optimiser.targeted and self.target is None:
            self.target = _rival(logits, self.y, self.rng)

        if self.target is None:
            return log_odds_against(logits, self.y).sum()

        return -log_odds_against(logits, self.target).sum()

    def update(self, logits: Tensor, gradients: Sequence[Tensor]) -> None:
        optimiser = self.optimiser
        length = min(2.5 / optimiser.steps, 1.0)

        if self.step == 0:
            self.strength = self._needed_strength(margin(logits, self.y), gradients)
            self.parameters = [
                optimiser.start * (2 * self.rng.rand(*part.shape) - 1) for part in self.parameters
            ]

        for i, gradient in enumerate(gradients):
            estimate = _unit(gradient)
            if optimiser.blindness:
                estimate = estimate + optimiser.blindness * self.rng.randn(*estimate.shape)

            self.velocities[i] = optimiser.momentum * self.velocities[i] + estimate
            moved = self.parameters[i].detach() + length * optimiser.direction(self.velocities[i])
            self.parameters[i] = moved.clamp(-1, 1).requires_grad_()

        self.step += 1

    def _rendered(self, strength: Tensor) -> Tensor:
        x = self.x
        for render, part in zip(self.renders, self.parameters, strict=True):
            x = render(x, part, strength)

        return x

    def _needed_strength(self, margins: Tensor, gradients: Sequence[Tensor]) -> Tensor:
        """From the first gradient, so that one recipe suits any render, model and size of image."""
        at_full_strength = sum(gradient.flatten(1).abs().sum(1) for gradient in gradients)
        needed = (margins.clamp_min(0) + margins.abs().mean()) / 2 / (at_full_strength + TINY)

        return (self.optimiser.reach * needed).clamp(_WEAKEST, 1).view(-1, 1, 1, 1)


def run_together(attacks: Iterable[RenderAttack], model: Model, at_once: int) -> None:
    """Take every step of these attacks. Each call of the model serves ``at_once`` of them."""
    waiting = list(attacks)

    with torch.enable_grad():
        # The longest go first, so that none is left to finish alone.
        while waiting := sorted(waiting, key=lambda attack: attack.step - attack.optimiser.steps):
            active = waiting[:at_once]
            logits = model(torch.cat([attack.shown() for attack in active]))
            own_logits = logits.split([len(attack.x) for attack in active])

            loss = torch.stack(
                [attack.loss(own) for attack, own in zip(active, own_logits, strict=True)]
            ).sum()
            leaves = [part for attack in active for part in attack.parameters]
            gradients = iter(torch.autograd.grad(loss, leaves))

            for attack, own in zip(active, own_logits, strict=True):
                attack.update(own.detach(), [next(gradients) for _ in attack.parameters])

            waiting = [attack for attack in waiting if attack.step < attack.optimiser.steps]


def loss_gradient(model: Model, x: Tensor, y: Tensor) -> Tensor:
    leaf = x.detach().requires_grad_()

    return input_gradient(log_odds_against(model(leaf), y), leaf)


def _rival(logits: Tensor, y: Tensor, rng: Rng) -> Tensor:
    """One of the five likeliest wrong classes."""
    wrong = logits.detach().scatter(1, y[:, None], -torch.inf)

    return wrong.topk(rng.randint(1, min(5, logits.shape[1] - 1))).indices[:, -1]


def _shifted(x: Tensor, rng: Rng) -> Tensor:
    """And perhaps mirrored, blurred or zoomed."""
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


def _warped(x: Tensor, rng: Rng) -> Tensor:
    return random_warp(x, rng.rand(len(x), 5))


def _unit(values: Tensor) -> Tensor:
    """Each row scaled to a root mean square of 1."""
    return values / per_row(values.flatten(1).square().mean(1).sqrt() + TINY, values)
