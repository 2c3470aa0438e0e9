"""Attacks that a detector makes on its own fitting images, to learn from.

Budgets are multiples of the model's typical distance to its boundary, so one recipe suits any data set.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch

from depthguard.attacks.direction import worth_attacking
from depthguard.attacks.distance import attack_distance
from depthguard.attacks.problem import Problem
from depthguard.attacks.registry import Attack
from depthguard.attacks.run import attack_images
from depthguard.data.imageset import ImageSet
from depthguard.data.loading import open_adversarial
from depthguard.detectors.base import FitContext
from depthguard.errors import DepthguardError
from depthguard.models.classifier import Classifier
from depthguard.numerics.noise import Noise
from depthguard.numerics.norms import INF
from depthguard.progress import track

_LARGEST_CHANGE = 0.5  # for each pixel
_TRIAL_IMAGES = 48


@dataclass(frozen=True)
class MixEntry:
    spec: str
    multiples: tuple[float, ...] = (1,)  # budgets, for an attack that takes one
    share: float = 0.1  # of the fitting images, for each budget


@dataclass(frozen=True)
class MixTurn:
    """One attack at one budget, on its share of the fitting images."""

    number: int
    attack: Attack
    multiple: float
    images: ImageSet
    distances: Callable[[], dict[float, float]]  # to the boundary, in each norm

    def successes(self, context: FitContext, victim: Classifier) -> ImageSet:
        attack = self.attack
        if attack.method.kind == "budget" and attack.norm is not None:
            widest = _LARGEST_CHANGE * math.prod(self.images.shape) ** (1 / attack.norm)
            eps = min(self.multiple * self.distances()[attack.norm], widest)
            attack = attack.with_options(eps=max(round(eps * 255), 1) / 255)

        attacked = attack_images(victim, self.images, attack, context.key + self.number)
        return open_adversarial(attacked, context.classifier)


BLIND = (
    MixEntry("fgsm", (2, 8, 32)),
    MixEntry("pgd:steps=10", (2, 8, 32)),
    MixEntry("pgd:norm=2,steps=10", (1, 4)),
    MixEntry("pgd:norm=1,steps=10", (2,)),
    MixEntry("deepfool:rivals=2,steps=20", share=0.2),
)


def training_attacks(context: FitContext, recipe: Sequence[MixEntry] = BLIND) -> ImageSet:
    """The user's attacks if there are any, and otherwise a generated mix."""
    if context.adversarial is not None:
        return context.adversarial

    turns = deal_turns(context, recipe)
    parts = [
        turn.successes(context, context.victim)
        for turn in track(turns, "Making training attacks", len(turns))
    ]
    if not sum(map(len, parts)):
        raise nothing_to_learn()

    return ImageSet.join(parts)


def nothing_to_learn() -> DepthguardError:
    return DepthguardError(
        "no attack on the fitting images fooled the model, so there is nothing to learn from: "
        "give more images or --adversarial files, or use a detector that needs no attacks"
    )


def deal_turns(context: FitContext, recipe: Sequence[MixEntry], fewest: int = 8) -> list[MixTurn]:
    """The fitting images take turns. Withholding a family changes no other turn."""
    sources = worth_attacking(context.clean, context.classifier)
    needs_gradients = any(Attack.parse(entry.spec).needs_gradients for entry in recipe)
    distances = cache(partial(_typical_distances, context, needs_gradients))

    turns: list[MixTurn] = []
    start = 0
    for entry in recipe:
        count = min(max(round(entry.share * len(context.clean)), fewest), len(sources))
        for multiple in entry.multiples:
            images = sources[(start + torch.arange(count)) % len(sources)]
            turns.append(MixTurn(len(turns), Attack.parse(entry.spec), multiple, images, distances))
            start += count

    return [turn for turn in turns if turn.attack.method.family not in context.withheld]


def _typical_distances(context: FitContext, gradients: bool) -> dict[float, float]:
    """The median distance to the boundary, in each norm. Without gradients, one level in every pixel."""
    if not gradients:
        return {norm: math.prod(context.clean.shape) ** (1 / norm) / 255 for norm in (1, 2, INF)}

    # A search that follows another model's gradients overshoots, so a stand-in is measured on its own.
    classifier = context.stand_in or context.classifier

    def median(norm: float) -> float:
        trial = Attack.parse(f"deepfool:norm={norm},rivals=1,steps=20")

        def distance(x: torch.Tensor) -> torch.Tensor:
            problem = Problem(classifier, x, classifier(x).argmax(1), Noise.of(x, context.key), False)
            return attack_distance(problem, trial)

        return float(context.clean[:_TRIAL_IMAGES].map(distance, classifier).median())

    l2 = median(2)
    linf = median(INF)

    # A perturbation's L1 size is about its L2 size squared over its largest value; sparse ones need less.
    return {2: l2, INF: max(linf, 1 / 255), 1: l2**2 / max(linf, 1e-9) / 4}
