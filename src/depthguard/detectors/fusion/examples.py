"""What fusion learns from: the fitting images as they are, after honest edits, and under attack.

The work is planned as small batches, each of which is made only when it is needed and can be kept on its own.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from depthguard.attacks.direction import MergedModel, is_among, merged_labels
from depthguard.attacks.upload import UploadedModel
from depthguard.attacks.wrappers import Model
from depthguard.data.imageset import ImageSet
from depthguard.detectors.base import FitContext
from depthguard.detectors.fusion.file_examples import CANDIDATES, edited_files, files_of_one_size
from depthguard.detectors.fusion.honest_edits import honest_edit
from depthguard.detectors.fusion.renders.optimise import Optimiser, loss_gradient
from depthguard.detectors.fusion.renders.render import curve_render, draw_render, noise_render
from depthguard.detectors.mix import MixEntry, MixTurn, deal_turns
from depthguard.errors import DepthguardError
from depthguard.numerics.rng import Rng

# Random renders, noise by a blind optimiser, and on the file, random renders and tone curves.
Style = Literal["render", "blind", "file", "curves"]

GIVEN = "given"  # the family of the user's own attacks
PASSES_PER_GRADIENT = 2.7  # a forward and a backward pass, roughly, in forward passes

# The attacks of the papers, cut short. Those that need only the model's outputs come first.
QUERIES = (
    MixEntry("square:steps=30", (8,), 0.2),
    MixEntry("square:steps=15", (24,), 0.08),
    MixEntry("square:norm=2,steps=15", (16,), 0.05),
    MixEntry("spatial:steps=5", share=0.15),
    MixEntry("spatial:steps=5,fill=edge", share=0.05),
)
GRADIENTS = (
    MixEntry("fgsm", (1, 2, 4, 8), 0.18),
    MixEntry("fgsm", (32,), 0.06),
    MixEntry("pgd:steps=5", (1, 2, 4, 8, 32), 0.06),
    MixEntry("bim:norm=2,steps=5", (1, 2), 0.18),
    MixEntry("bim:norm=2,steps=5", (4, 8), 0.06),
    MixEntry("pgd:norm=1,steps=5", (2, 6), 0.07),
    MixEntry("deepfool:rivals=1,steps=10", share=0.2),
    MixEntry("diverse:steps=5", (2, 4, 8), 0.15),
    MixEntry("diverse:norm=2,steps=5", (3, 6), 0.1),
)

_BATCH = 128
_MOST_RENDER_ATTACKS = 4000
_BLIND_SHARE = 0.07  # further attacks that follow a noisy gradient, as those by queries do


@dataclass(frozen=True)
class Examples:
    x: Tensor
    sources: Tensor
    resembles: frozenset[str] = frozenset()  # the families of attack that they are, or are like


@dataclass(frozen=True)
class Batch:
    name: str  # the same name gives the same examples, within one folder of saved work
    kind: Literal["clean", "honest", "listed", "render", "given", "marked as attacks", "marked honest"]
    make: Callable[[], Examples | None]  # None if its family is withheld
    images: float  # about how many it gives
    passes: float = 0  # about how many forward passes they take to make
    on_files: bool = False


@dataclass(frozen=True)
class Amounts:
    """How much to make for each fitting image."""

    edits: int
    listed: float  # of the shares in QUERIES and GRADIENTS
    renders: float
    most_steps: int
    most_of_one_shape: int  # images that share a render
    # For photographs, those that are made on the file.
    file_edits: int = 0
    file_renders: float = 0
    file_curves: float = 0  # few of these succeed, and among the renders they are too rare to learn from

    @classmethod
    def of(cls, context: FitContext, effort: float) -> "Amounts":
        """Large images go with costly models. They also fall in fewer steps."""
        if math.prod(context.clean.shape[1:]) > 96**2:
            amounts = cls(math.ceil(effort), 0.12 * effort, 0.7 * effort, 6, 4)
        else:
            amounts = cls(math.ceil(2 * effort), 0.4 * effort, 3 * effort, 14, 16)

        if not context.has_photographs:
            return amounts

        return replace(
            amounts, renders=amounts.renders / 2, file_edits=1, file_renders=effort, file_curves=effort / 2
        )


def clean_batches(context: FitContext, effort: float) -> list[Batch]:
    amounts = Amounts.of(context, effort)

    # Images of a protected class are seldom predicted as another, and otherwise cannot be flagged.
    negatives = context.clean[~is_among(context.clean.y, context.classifier.protected)]
    if not len(negatives):
        raise DepthguardError("all the images are of protected classes: give others too")

    batches = []
    for index, images in enumerate(negatives.chunks(_BATCH)):
        batches.append(Batch(f"clean-{index}", "clean", partial(_as_they_are, images), len(images)))

        for copy in range(amounts.edits):
            name = f"honest-{index}-{copy}"
            batches.append(Batch(name, "honest", partial(_edited, context, images, name), len(images)))

        for copy in range(amounts.file_edits):
            name = f"honest-file-{index}-{copy}"
            make = partial(_edited_files, context, images, name)
            batches.append(Batch(name, "honest", make, len(images), on_files=True))

    return batches


def attack_batches(context: FitContext, effort: float, *, gradients: bool) -> Iterator[Batch]:
    amounts = Amounts.of(context, effort)

    share = amounts.listed if gradients else effort
    recipe = [
        replace(entry, share=share * entry.share) for entry in QUERIES + (GRADIENTS if gradients else ())
    ]
    for turn in deal_turns(context, recipe, fewest=4):
        steps = turn.attack.options.get("steps", 1) * (
            PASSES_PER_GRADIENT if turn.attack.needs_gradients else 1
        )
        count = len(turn.images)
        yield Batch(
            f"listed-{share}-{turn.number}", "listed", partial(_listed, context, turn), count, count * steps
        )

    if gradients:
        yield from _render_batches(context, amounts, effort)

    if context.adversarial is not None:
        for images in context.adversarial.chunks(_BATCH):
            yield Batch("given", "given", partial(_as_they_are, images, frozenset({GIVEN})), len(images))


def marked_batches(context: FitContext) -> Iterator[Batch]:
    if context.feedback is None:
        return

    attacks, honest = context.feedback.attacks, context.feedback.honest
    if len(attacks):
        yield Batch("marked", "marked as attacks", partial(_as_they_are, attacks), len(attacks))
    if len(honest):
        yield Batch("marked", "marked honest", partial(_as_they_are, honest), len(honest))


def _render_batches(context: FitContext, amounts: Amounts, effort: float) -> Iterator[Batch]:
    """Each batch has a render of its own, so small batches give more shapes."""
    clean = context.clean
    most = _MOST_RENDER_ATTACKS * effort
    total = min(amounts.renders * len(clean), most)
    size = min(context.profile.batch_size, amounts.most_of_one_shape, 16 if total > 2000 else 8)

    counts: dict[Style, float] = {
        "render": total,
        "blind": _BLIND_SHARE * total,
        "file": min(amounts.file_renders * len(clean), most),
        "curves": min(amounts.file_curves * len(clean), most),
    }
    for style, count in counts.items():
        on_files = style in ("file", "curves")
        opened = size * CANDIDATES if on_files else size

        for index in range(math.ceil(count / size)):
            name = f"{style}-{amounts.most_steps}-{size}-{index}"
            images = context.sources[(index * size + torch.arange(opened)) % len(context.sources)]

            rng = Rng((context.key, name, "optimiser"), torch.device("cpu"))
            optimiser = Optimiser.draw(rng, amounts.most_steps)
            if style == "blind":
                optimiser = optimiser.blinded(rng)

            passes = size * (optimiser.steps * PASSES_PER_GRADIENT + 3)
            make = partial(
                _rendered_files if on_files else _rendered, context, images, optimiser, style, name
            )
            yield Batch(name, "render", make, size, passes, on_files)


def _as_they_are(images: ImageSet, resembles: frozenset[str] = frozenset()) -> Examples:
    return Examples(images.load(), images.ids, resembles)


def _edited(context: FitContext, images: ImageSet, name: str) -> Examples:
    rng = Rng((context.key, name), torch.device("cpu"))
    edited = [honest_edit(chunk.load(), rng)[1] for chunk in images.chunks(2)]

    return Examples(torch.cat(edited), images.ids)


def _edited_files(context: FitContext, images: ImageSet, name: str) -> Examples:
    return Examples(edited_files(context, images, Rng((context.key, name), torch.device("cpu"))), images.ids)


def _listed(context: FitContext, turn: MixTurn) -> Examples:
    return _as_they_are(turn.successes(context), frozenset({turn.attack.method.family}))


def _rendered(
    context: FitContext, images: ImageSet, optimiser: Optimiser, style: Style, name: str
) -> Examples | None:
    device = context.classifier.device
    rng = Rng((context.key, name), device)

    return _attacked(context, context.victim, images, images.load(device), optimiser, style, rng)


def _rendered_files(
    context: FitContext, candidates: ImageSet, optimiser: Optimiser, style: Style, name: str
) -> Examples | None:
    device = context.classifier.device
    rng = Rng((context.key, name), device)
    images, files, route = files_of_one_size(context, candidates, rng)

    model = UploadedModel(context.victim, context.victim, route)
    made = _attacked(context, model, images, files.to(device), optimiser, style, rng)

    return made and replace(made, x=route(made.x))


def _attacked(
    context: FitContext,
    model: Model,
    images: ImageSet,
    x: Tensor,
    optimiser: Optimiser,
    style: Style,
    rng: Rng,
) -> Examples | None:
    """Two tries on each image: the attack, and then a weaker copy if that works or a stronger one if not."""
    y = merged_labels(images.y.to(x.device), context.classifier.protected)
    model = MergedModel(model, context.victim)

    if style == "blind":
        renders = [noise_render(x, rng)]
        resembles = frozenset({"query"})
    elif style == "curves":
        renders = [curve_render(x, rng)]
        resembles = renders[0].resembles
    else:
        count = 2 if rng.chance(0.12) else 1
        renders = [draw_render(x, rng, partial(loss_gradient, model, x, y)) for _ in range(count)]
        resembles = frozenset().union(*(render.resembles for render in renders))

    if resembles & context.withheld:
        return None

    attacked, weaker, stronger = optimiser.attack(model, x, y, renders, rng)
    fools = model(attacked).argmax(1) != y
    copies = torch.where(fools.view(-1, 1, 1, 1), weaker, stronger)
    copy_fools = model(copies).argmax(1) != y

    # An image that the model had wrong all along was not attacked.
    kept = torch.cat([fools, copy_fools]) & (model(x).argmax(1) == y).repeat(2)
    return Examples(torch.cat([attacked, copies])[kept], images.ids.repeat(2)[kept.cpu()], resembles)
