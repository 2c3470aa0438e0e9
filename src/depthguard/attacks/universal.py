"""One perturbation for all images (Moosavi-Dezfooli et al. 2017), by minibatch ascent (Shafahi et al. 2020).

No image is attacked with a perturbation that was made on it. The images are dealt into two halves, and each
half gets the perturbation that was made on the other.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from depthguard.attacks.adam import Adam, cosine_decay
from depthguard.attacks.boundary import random_image
from depthguard.attacks.diverse import random_view
from depthguard.attacks.problem import Problem, log_odds_against
from depthguard.attacks.wrappers import route_of
from depthguard.models.gradients import input_gradient
from depthguard.numerics.noise import Noise
from depthguard.numerics.norms import INF, direction
from depthguard.specs import Count, Norm, Positive

_MINIBATCH = 8
_RATE = 0.5  # as a share of the budget
_ENOUGH = 5.0  # log-odds against the label, beyond which an image stops pulling


def universal(
    problem: Problem, *, norm: Norm = INF, eps: Positive | None = None, epochs: Count = 20
) -> Callable[[Problem], Tensor]:
    """Learn from the distinct images of ``problem``, and return the attack on any batch.

    A lone image has no others, so its perturbation is made on random images.
    """
    assert eps is not None
    order = problem.noise.seeds.argsort()
    first = problem[order[0::2]]
    second = problem[order[1::2]] if len(order) > 1 else _random_images(problem)

    from_first = _learn(first, eps, epochs)
    from_second = _learn(second, eps, epochs)

    def apply(batch: Problem) -> Tensor:
        seeds = batch.noise.seeds
        in_first = torch.isin(seeds, first.noise.seeds)
        in_second = torch.isin(seeds, second.noise.seeds)

        # An image that neither was made on may take either.
        takes_first = in_second | (~in_first & (seeds % 2 == 0))
        delta = torch.where(takes_first[:, None, None, None], from_first, from_second)

        route = route_of(batch.model)
        return batch.x + (delta if route is None else route.linear.spread(delta))

    return apply


def _learn(problem: Problem, eps: float, epochs: int) -> Tensor:
    """A 1×C×H×W perturbation. The images are shifted and mirrored, so that a few stand for many."""
    delta = torch.zeros_like(problem.x[:1])
    adam = Adam(delta)
    reach = math.ceil(min(problem.x.shape[2:]) / 8)
    per_epoch = math.ceil(len(problem.x) / _MINIBATCH)
    steps = epochs * per_epoch

    for epoch in range(epochs):
        order = problem.noise.uniform((), "order", epoch).argsort(stable=True)
        for index, rows in enumerate(order.tensor_split(per_epoch)):
            part = problem[rows]
            images = random_view(part.x, part.noise, epoch, reach, flip=True)
            gradient = _shared_gradient(part, (images + delta).clamp(0, 1))

            rate = _RATE * eps * cosine_decay(epoch * per_epoch + index, steps)
            delta = (delta + rate * adam(gradient)).clamp(-eps, eps)

    return delta


def _shared_gradient(problem: Problem, images: Tensor) -> Tensor:
    """The sum of the images' directions of ascent. Those that are well fooled count for little."""
    leaf = images.detach().requires_grad_()
    loss = log_odds_against(problem.model(leaf), problem.y)
    gradient = input_gradient(-F.softplus(_ENOUGH - loss), leaf)
    return direction(gradient.sum(0, keepdim=True), 2)


def _random_images(problem: Problem) -> Problem:
    """Noise of several grains, under the labels that the model gives it. It owes nothing to the images."""
    noise = Noise(torch.arange(_MINIBATCH, device=problem.x.device))
    blank = replace(problem, x=problem.x.new_zeros(_MINIBATCH, *problem.x.shape[1:]), noise=noise)

    x = torch.stack([random_image(blank, attempt)[attempt] for attempt in range(_MINIBATCH)])
    return replace(blank, x=x, y=problem.model(x).argmax(1))
