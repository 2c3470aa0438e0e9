"""Random renders as training attacks: how many of each style, and making a batch of them."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from depthguard.attacks.direction import MergedModel, merged_labels
from depthguard.attacks.upload import Route
from depthguard.data.imageset import ImageSet
from depthguard.data.uploads import resampled
from depthguard.detectors.fusion.examples import PASSES_PER_GRADIENT, Batch, Examples
from depthguard.detectors.fusion.renders.optimise import Optimiser, RenderAttack, loss_gradient, run_together
from depthguard.detectors.fusion.renders.render import curve_render, draw_render, noise_render
from depthguard.detectors.fusion.setup import Setup
from depthguard.models.guarded import is_among
from depthguard.numerics.norms import to_8_bit
from depthguard.numerics.rng import Rng

# blind: noise by a poor gradient, as queries give it. one-step: a single large step of noise.
# curves: tone curves. They fool the model only near a boundary, and are too rare among the random renders.
Style = Literal["random", "blind", "one-step", "curves"]

_MOST_ATTACKS = 4000
_MODEL_BATCHES = 3  # of attacks in one of ours. As the short ones end, the others take their places
_SIZE_STEP = 16  # pixels, to which the sides of a file are rounded, so that few resizes have to be measured


def render_batches(setup: Setup) -> Iterator[Batch]:
    """For each fitting image, this many attacks of each style: on the model's pixels, and on the file."""
    on_pixels = 0.7 if setup.has_large_images else 3
    plan: list[tuple[Style, bool, float]] = [("random", False, on_pixels), ("blind", False, 0.07 * on_pixels)]
    if setup.context.has_photographs:
        plan = [(style, False, share / 4) for style, _, share in plan]
        plan += [("random", True, 0.9), ("curves", True, 0.3), ("one-step", True, 0.06)]

    for style, on_files, per_image in plan:
        count = setup.effort * min(per_image * len(setup.context.clean), _MOST_ATTACKS)
        size = 4 if setup.has_large_images else 16 if count > 2000 else 8
        images = setup.frail if style == "curves" else setup.right
        sources = _in_turn(setup, images, math.ceil(count / size) * size, on_files)

        at_once = max(setup.context.profile.batch_size // size, 1)
        for index, images in enumerate(sources.chunks(size * max(_MODEL_BATCHES * at_once, 4))):
            name = f"{style}-{on_files}-{size}-{index}-{len(images)}"
            make = partial(render_attacks, setup, images, style, name, size, on_files=on_files)
            passes = len(images) * (_most_steps(setup) / 2 * PASSES_PER_GRADIENT + 2)

            yield Batch(name, "render", make, len(images), passes)


def render_attacks(
    setup: Setup, images: ImageSet, style: Style, name: str, size: int, *, on_files: bool
) -> list[Examples]:
    """Each ``size`` images share a render. Each gives the attack and a copy, where these fool the model.

    The copy is weaker if the attack works, and stronger if not.
    """
    victim = setup.victim
    model = MergedModel(victim, victim)
    batch_size = setup.context.profile.batch_size

    if on_files:
        proportions = [file.shape[1] / file.shape[2] for file in setup.files(images)]
        images = images[torch.tensor(proportions).argsort(stable=True)]

    groups = list(images.chunks(size))
    rngs = [Rng((setup.context.key, name, index), victim.device) for index in range(len(groups))]
    planned = [_plan(setup, group, style, rng, on_files) for group, rng in zip(groups, rngs, strict=True)]
    run_together([attack for attack, _ in planned], model, at_once=max(batch_size // size, 1))

    y = torch.cat([attack.y for attack, _ in planned])

    def judged(scales: list[Tensor | float]) -> tuple[Tensor, Tensor]:
        results = [
            (attack.result(scale), route) for (attack, route), scale in zip(planned, scales, strict=True)
        ]
        x = torch.cat([route(result) if route else result for result, route in results])

        return x, torch.cat([model(part) for part in x.split(batch_size)]).argmax(1) != y

    attacked, fools = judged([1] * len(groups))
    scales = [
        torch.where(worked, rng.uniform(0.4, 0.7), rng.uniform(1.3, 2)).view(-1, 1, 1, 1)
        for worked, rng in zip(fools.split(size), rngs, strict=True)
    ]
    copies, copy_fools = judged(list(scales))

    x = torch.stack([attacked, copies], 1).cpu().split(size)
    kept = torch.stack([fools, copy_fools], 1).cpu().split(size)

    found = []
    for group, (attack, _), pairs, is_kept in zip(groups, planned, x, kept, strict=True):
        rows = is_kept.nonzero()[:, 0]
        resembles = frozenset().union(*(render.resembles for render in attack.renders))
        resembles = frozenset({"query"}) if style == "blind" else resembles
        found.append(Examples(pairs[is_kept], group.y[rows], group.ids[rows], resembles))

    return found


def _in_turn(setup: Setup, right: ImageSet, count: int, on_files: bool) -> ImageSet:
    """With protected classes, every other turn is theirs. The rest still show what attacks look like."""
    turns = torch.arange(count) + on_files * len(right) // 2
    rows = turns % len(right)

    protected = is_among(right.y, setup.context.classifier.protected).nonzero()[:, 0]
    if len(protected):
        rows = torch.where(turns % 2 == 0, protected[turns // 2 % len(protected)], turns // 2 % len(right))

    return right[rows]


def _most_steps(setup: Setup) -> int:
    return 6 if setup.has_large_images else 14


def _plan(
    setup: Setup, images: ImageSet, style: Style, rng: Rng, on_files: bool
) -> tuple[RenderAttack, Route | None]:
    victim = setup.victim
    y = merged_labels(images.y.to(victim.device), victim.protected)
    x = pixels = images.load(victim.device)

    route = None
    if on_files:
        x = _of_one_size(setup.files(images)).to(victim.device)
        route = setup.route((x.shape[2], x.shape[3]), rng)

    def to_pixels(changed: Tensor) -> Tensor:
        """Only the result needs the real encoder and resize."""
        return changed if route is None else pixels + route.linear(changed - x)

    def gradient() -> Tensor:
        return loss_gradient(lambda changed: MergedModel(victim, victim)(to_pixels(changed)), x, y)

    optimiser = Optimiser.draw(rng, _most_steps(setup))
    if style == "random":
        renders = [draw_render(x, rng, gradient) for _ in range(2 if rng.chance(0.12) else 1)]
    elif style == "curves":
        renders = [curve_render(x, rng)]
    else:
        renders = [noise_render(x, rng)]
        optimiser = optimiser.blinded(rng) if style == "blind" else Optimiser(1, rng.log_uniform(8, 60))

    return RenderAttack(x, y, renders, optimiser, rng, to_pixels), route


def _of_one_size(files: list[Tensor]) -> Tensor:
    _, height, width = files[len(files) // 2].shape
    if height > width:
        height = max(round(height / _SIZE_STEP) * _SIZE_STEP, width)
    else:
        width = max(round(width / _SIZE_STEP) * _SIZE_STEP, height)

    return to_8_bit(torch.stack([resampled(file, (height, width)) for file in files]))
