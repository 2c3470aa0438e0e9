"""What fusion learns from: the fitting images as they are, after edits, and under attack.

The work is planned as small batches, each of which is made only when it is needed and can be kept on its own.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from depthguard.data.hand_edits import EDITS, edit_by_hand
from depthguard.data.imageset import ImageSet
from depthguard.data.uploads import uploaded
from depthguard.detectors.fusion.honest_edits import honest_edit, other_reading
from depthguard.detectors.fusion.setup import Setup, draw_encoder
from depthguard.detectors.mix import MixEntry, MixTurn, deal_turns
from depthguard.numerics.rng import Rng

# "edited" is by hand: an attack where it fools the model, and else honest.
Kind = Literal["clean", "honest", "edited", "listed", "render", "given", "marked as attacks", "marked honest"]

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


@dataclass(frozen=True)
class Examples:
    x: Tensor
    y: Tensor | None  # the true labels, unless the images are the user's attacks or feedback
    sources: Tensor
    resembles: frozenset[str] = frozenset()  # the families of attack that they are, or are like


@dataclass(frozen=True)
class Batch:
    name: str  # the same name gives the same examples, within one folder of saved work
    kind: Kind
    make: Callable[[], list[Examples]]
    images: float  # about how many it gives
    passes: float = 0  # about how many forward passes they take to make


def honest_batches(setup: Setup) -> Iterator[Batch]:
    clean = setup.context.clean

    for index, images in enumerate(clean.chunks(_BATCH)):
        yield Batch(f"clean-{index}", "clean", partial(_as_they_are, images), len(images))

    # Of photographs, most edits are made on the file.
    on_files = setup.context.has_photographs
    on_pixels = 0.4 if on_files else 1 if setup.has_large_images else 2

    yield from _edit_batches(setup, "honest", "honest", clean, on_pixels, partial(_edited, on_files=False))
    yield from _edit_batches(setup, "honest-file", "honest", clean, on_files, partial(_edited, on_files=True))
    yield from _edit_batches(setup, "readings", "honest", clean, 0.2, _read_otherwise)


def hand_batches(setup: Setup) -> Iterator[Batch]:
    return _edit_batches(setup, "by-hand", "edited", setup.right, 0.6, _edited_by_hand)


def listed_batches(setup: Setup) -> Iterator[Batch]:
    gradients = setup.has_gradients
    share = setup.effort * (1 if not gradients else 0.05 if setup.has_large_images else 0.4)
    entries = QUERIES + (GRADIENTS if gradients else ())
    recipe = [replace(entry, share=share * entry.share) for entry in entries]

    for turn in deal_turns(setup.context, recipe, fewest=4):
        passes = turn.attack.options.get("steps", 1) * len(turn.images)
        if turn.attack.needs_gradients:
            passes *= PASSES_PER_GRADIENT

        make = partial(_listed, setup, turn)
        yield Batch(f"listed-{share}-{turn.number}", "listed", make, len(turn.images), passes)


def users_batches(setup: Setup) -> Iterator[Batch]:
    context = setup.context

    if context.adversarial is not None:
        for images in replace(context.adversarial, labels=None).chunks(_BATCH):
            yield Batch("given", "given", partial(_as_they_are, images, GIVEN), len(images))

    if context.feedback is not None:
        marked: dict[Kind, ImageSet] = {
            "marked as attacks": context.feedback.attacks,
            "marked honest": context.feedback.honest,
        }
        for kind, images in marked.items():
            if len(images):
                yield Batch("marked", kind, partial(_as_they_are, images), len(images))


def _edit_batches(
    setup: Setup,
    title: str,
    kind: Kind,
    images: ImageSet,
    per_image: float,
    make: Callable[[Setup, ImageSet, Rng], list[Examples]],
) -> Iterator[Batch]:
    """The images take turns, from a place that the title sets."""
    key = (setup.context.key, title)
    count = math.ceil(per_image * setup.effort * len(images))
    rows = (Rng(key).randrange(len(images)) + torch.arange(count)) % len(images)

    def made(chunk: ImageSet, index: int) -> list[Examples]:
        return make(setup, chunk, Rng((*key, index)))

    for index, chunk in enumerate(images[rows].chunks(_BATCH)):
        yield Batch(f"{title}-{index}-{len(chunk)}", kind, partial(made, chunk, index), len(chunk))


def _as_they_are(images: ImageSet, *resembles: str) -> list[Examples]:
    return [Examples(images.load(), images.labels, images.ids, frozenset(resembles))]


def _changed(
    setup: Setup, images: ImageSet, change: Callable[[Tensor, Rng], Tensor], rng: Rng, on_files: bool
) -> Examples:
    """``change`` takes one image, as a batch. A file is then saved again, and resized for the model."""
    if on_files:
        preprocessing = setup.context.classifier.preprocessing
        x = [
            uploaded(change(file[None], rng), draw_encoder(rng), preprocessing)
            for file in setup.files(images)
        ]
    else:
        x = [change(image[None], rng) for image in images.load()]

    return Examples(torch.cat(x), images.y, images.ids)


def _edited(setup: Setup, images: ImageSet, rng: Rng, *, on_files: bool) -> list[Examples]:
    def change(x: Tensor, rng: Rng) -> Tensor:
        is_only_saved = on_files and rng.chance(0.15)
        return x if is_only_saved else honest_edit(x, rng)[1]

    return [_changed(setup, images, change, rng, on_files)]


def _read_otherwise(setup: Setup, images: ImageSet, rng: Rng) -> list[Examples]:
    return [_changed(setup, images, other_reading, rng, on_files=False)]


def _edited_by_hand(setup: Setup, images: ImageSet, rng: Rng) -> list[Examples]:
    images = images[torch.tensor(rng.sample(range(len(images)), len(images)))]

    found = []
    for index, kind in enumerate(list(EDITS)[: len(images)]):

        def change(x: Tensor, rng: Rng, kind: str = kind) -> Tensor:
            return edit_by_hand(x[0], kind, rng)[None]  # type: ignore[arg-type]

        examples = _changed(setup, images[index :: len(EDITS)], change, rng, setup.context.has_photographs)
        found.append(replace(examples, resembles=frozenset({"edits", f"edits:{kind}"})))

    return found


def _listed(setup: Setup, turn: MixTurn) -> list[Examples]:
    # The others read small differences between logits.
    is_coarse = turn.attack.needs_gradients and turn.attack.method.kind == "budget"
    successes = turn.successes(setup.context, setup.victim if is_coarse else setup.context.victim)

    return _as_they_are(successes, turn.attack.method.family)
