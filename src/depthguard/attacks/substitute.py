"""A transfer attack that brings its own second model (Papernot et al. 2017; Orekondy et al. 2019).

A small network learns to copy the victim's answers, on the images and on blends and crops of them. `diverse`
then attacks that network. The victim gives no gradient, and is not asked about any attacked image.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from depthguard.attacks.diverse import diverse
from depthguard.attacks.problem import Problem
from depthguard.attacks.wrappers import with_network
from depthguard.numerics.noise import generator
from depthguard.numerics.norms import INF
from depthguard.specs import Count, Norm, Positive

_SIDE = 64  # larger images are shrunk to this for the network
_WIDTHS = (16, 32, 64, 96)
_MINIBATCH = 32
_TEMPERATURE = 3.0


def substitute(
    problem: Problem,
    *,
    norm: Norm = INF,
    eps: Positive | None = None,
    steps: Count = 20,
    queries: Count = 8,
    epochs: Count = 8,
) -> Callable[[Problem], Tensor]:
    """Ask the victim ``queries`` times for each image of ``problem``, and return the attack on any batch."""
    rng = generator("substitute", int(problem.noise.seeds.sum()))

    asked = []
    answers = []
    for query in range(queries):
        images = _varied(problem.x, rng) if query else problem.x
        asked.append(_shrunk(images))
        answers += [problem.model(part) for part in images.split(problem.batch_size)]

    network = _trained(torch.cat(asked), torch.cat(answers), epochs, rng)

    def apply(batch: Problem) -> Tensor:
        copy = with_network(batch.model, lambda x: network(_shrunk(x)))
        return diverse(replace(batch, model=copy), norm=norm, eps=eps, steps=steps)

    return apply


def _varied(x: Tensor, rng: torch.Generator) -> Tensor:
    """Each image zoomed, shifted and perhaps mirrored, with a little of another blended in."""
    zoom, down, across, mirror, blend = torch.rand(5, len(x), generator=rng).to(x.device)
    scale = 1 - 0.35 * zoom

    transform = x.new_zeros(len(x), 2, 3)
    transform[:, 0, 0] = scale * (mirror - 0.5).sign()
    transform[:, 1, 1] = scale
    transform[:, 0, 2] = (1 - scale) * (2 * across - 1)
    transform[:, 1, 2] = (1 - scale) * (2 * down - 1)

    places = F.affine_grid(transform, list(x.shape), align_corners=False)
    moved = F.grid_sample(x, places, padding_mode="border", align_corners=False)
    others = moved[torch.randperm(len(x), generator=rng).to(x.device)]

    return torch.lerp(moved, others, 0.5 * blend.view(-1, 1, 1, 1) ** 2)


def _shrunk(x: Tensor) -> Tensor:
    if max(x.shape[2:]) <= _SIDE:
        return x

    return F.interpolate(x, (_SIDE, _SIDE), mode="bilinear", antialias=True)


def _trained(x: Tensor, logits: Tensor, epochs: int, rng: torch.Generator) -> nn.Module:
    """By distillation: the network matches the victim's softened probabilities."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(rng.initial_seed())
        network = _network(x.shape[1], logits.shape[1]).to(x.device)

    wanted = (logits / _TEMPERATURE).softmax(1)
    batches = [
        rows for _ in range(epochs) for rows in torch.randperm(len(x), generator=rng).split(_MINIBATCH)
    ]
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05)

    for step, rows in enumerate(batches):
        optimiser.param_groups[0]["lr"] = 0.005 * min((step + 1) / 20, 1 - step / len(batches))
        with torch.enable_grad():
            F.cross_entropy(network(x[rows]), wanted[rows]).backward()
        optimiser.step()
        optimiser.zero_grad()

    return network.eval().requires_grad_(False)


def _network(channels: int, n_classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in zip((channels, *_WIDTHS), _WIDTHS, strict=False):
        layers += [nn.Conv2d(before, after, 3, 2, 1), nn.GroupNorm(4, after), nn.SiLU()]

    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * _WIDTHS[-1], n_classes)
    )
