"""The control that shows how a detector can score 100 on clean against clean.

HAMPER is fitted and tested twice. With one draw of sub-samples and cuts, the same depth function measures
every image. With two, the positives get a draw of their own, as they do in the authors' code.
"""

import math

import torch
from torch import Tensor

from benchmarks.papers import protocol
from benchmarks.papers.lab import Lab
from benchmarks.papers.scoring import Row, row, separated
from depthguard.data.imageset import ImageSet
from depthguard.data.opening import open_adversarial
from depthguard.detectors.base import Task
from depthguard.detectors.hamper import LayerDepth, all_depths, fit_depths
from depthguard.models.layers import last_layers
from depthguard.numerics.projections import Projection
from depthguard.numerics.regression import least_squares

SAME_IMAGES = "the same clean images"
SETTINGS = ("one draw", "two draws")

Draw = dict[str, LayerDepth]


def two_draws(lab: Lab) -> list[Row]:
    classifier = lab.classifier
    task = Task(classifier, lab.fitting, lab.reference, None, key=0)
    positives = {SAME_IMAGES: [lab.fitting, lab.test]} | {
        spec: [open_adversarial(part, classifier, classifier.preprocessing) for part in lab.attacked(spec)]
        for spec in protocol.two_draw_attacks()
    }
    with classifier.in_use():
        draws = dict(zip(SETTINGS, draw_twice(task), strict=True))
        clean = [_depths(task, images, draws["one draw"]) for images in (lab.fitting, lab.test)]
        return [
            row(lab.name, setting, "hamper", name, **_measured(task, clean, taught, tested, draw))
            for name, (taught, tested) in positives.items()
            for setting, draw in draws.items()
            if len(taught) and len(tested)
        ]


def draw_twice(task: Task, halfspaces: int = 10_000) -> list[Draw]:
    """The same directions and reference images each time."""
    rng, device = task.rng("halfspaces"), task.classifier.device
    projections = {
        layer.name: Projection.draw(math.prod(layer.shape), halfspaces, rng, device)
        for layer in last_layers(task.profile.layers)
    }
    return [fit_depths(task, projections, 32, 0.5, rng) for _ in SETTINGS]


def _depths(task: Task, images: ImageSet, draw: Draw) -> Tensor:
    return images.map(lambda x: all_depths(task.classifier, x, draw)[1], task.classifier)


def _measured(task: Task, clean: list[Tensor], taught: ImageSet, tested: ImageSet, draw: Draw) -> Row:
    rows, sources = (
        torch.cat([clean[0], _depths(task, taught, draw)]),
        torch.cat([task.clean.ids, taught.ids]),
    )
    score = least_squares(rows, torch.arange(len(rows)) >= len(task.clean), sources)
    return separated(score(clean[1]).cpu().numpy(), score(_depths(task, tested, draw)).cpu().numpy())
