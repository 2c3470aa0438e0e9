"""A detector that is fitted again for each attack, as `compare --setting aware` does.

Only its last step depends on the attack: a regression on its features. So the features of the clean images
are measured once here, and not 38 times. A test holds the figures to those of `compare`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from benchmarks import common
from benchmarks.papers.study import Row, Study, open_study
from depthguard.data.imageset import ImageSet
from depthguard.detectors.base import FitContext
from depthguard.detectors.baselines import kd_bu
from depthguard.detectors.baselines.kd import KernelDensity
from depthguard.detectors.baselines.mc_dropout import McDropout
from depthguard.detectors.baselines.separators import logistic
from depthguard.detectors.baselines.supervision import noisy
from depthguard.detectors.hamper import all_depths, default_halfspaces, fit_depths
from depthguard.detectors.registry import parse_detector
from depthguard.models.layers import Layer, last_layers
from depthguard.numerics.projections import Projection
from depthguard.numerics.regression import Linear, least_squares

TWO_DRAWS = "hamper, two draws"

# The paper's settings, which are `hamper`'s defaults.
SUBSAMPLE = 32
REACH = 0.5

Measure = Callable[[Tensor], Tensor]  # images to N × versions × features
Regress = Callable[[Sequence[Tensor], Tensor, Tensor], tuple[int, Linear]]


@dataclass(frozen=True)
class Features:
    of_clean: Measure
    of_attacks: Measure  # the same, except in the two-draw control
    regress: Regress
    learns_from_noise: bool


def aware(setup: common.Setup, detector: str, specs: list[str], fitting: int) -> Row:
    """Each attack is made on ``fitting`` images, to learn from."""
    study = open_study(setup)

    with study.classifier.in_use():
        features = _features(study, detector, specs, fitting)
        clean = [
            measured(study, images, features.of_clean) for images in (study.context.clean, study.negatives)
        ]

        row: Row = {}
        for spec in specs:
            lessons = study.successes(study.lessons(spec, fitting))
            positives = study.positives(spec)
            if not lessons or not positives:
                row[spec] = None
                continue

            version, score = _learn(study, features, clean[0], lessons, fitting)
            tested = (clean[1], measured(study, positives, features.of_attacks))
            row[spec] = study.metrics(*(score(part[:, version]).cpu().numpy() for part in tested), positives)

    return row


def measured(study: Study, images: ImageSet, measure: Measure) -> Tensor:
    return images.map(measure, study.classifier)


def depth_draws(
    context: FitContext, layers: Sequence[Layer] | None = None, halfspaces: int | None = None
) -> Callable[[], Measure]:
    """Each call draws new sub-samples and cuts, along the same directions. The first draw is `hamper`'s."""
    rng = context.rng("halfspaces")
    count = halfspaces or default_halfspaces(context.profile.n_classes)
    projections = {
        layer.name: Projection.draw(math.prod(layer.shape), count, rng, context.classifier.device)
        for layer in layers or last_layers(context.profile.layers)
    }

    def draw() -> Measure:
        depths = fit_depths(context, projections, SUBSAMPLE, REACH, rng)

        return lambda x: all_depths(context.classifier, x, depths)[1][:, None]

    return draw


def _features(study: Study, detector: str, specs: list[str], fitting: int) -> Features:
    context = study.context

    if detector in ("hamper", TWO_DRAWS):
        draw = depth_draws(context)
        first = draw()

        return Features(first, draw() if detector == TWO_DRAWS else first, _ridge, learns_from_noise=False)

    kind, options = parse_detector(detector)
    if kind is kd_bu.KdBu:
        density = KernelDensity.fit(context)
        dropout = McDropout.fit(context, passes=options["passes"])
        measure = partial(kd_bu.by_bandwidth, study.classifier, density, dropout, kd_bu.widened(density))
    else:
        # Its features do not depend on the attacks that this fit is given.
        any_attacks = ImageSet.join([study.successes(study.lessons(spec, fitting)) for spec in specs])[
            :fitting
        ]
        fitted = kind.fit(replace(context, adversarial=any_attacks), **options)

        def measure(x: Tensor) -> Tensor:
            return fitted.features(study.classifier, x)[1][:, None]

    return Features(measure, measure, logistic, learns_from_noise=True)


def _learn(
    study: Study, features: Features, clean: Tensor, lessons: ImageSet, fitting: int
) -> tuple[int, Linear]:
    context = study.context
    rows = [clean]
    sources = [context.clean.ids]

    if features.learns_from_noise:
        with_noise = noisy(context, context.clean[:fitting], lessons)
        rows.append(measured(study, with_noise, features.of_clean))
        sources.append(with_noise.ids)

    values = torch.cat([*rows, measured(study, lessons, features.of_attacks)])
    is_attack = torch.arange(len(values)) >= len(values) - len(lessons)

    return features.regress(values.unbind(1), is_attack, torch.cat([*sources, lessons.ids]))


def _ridge(versions: Sequence[Tensor], is_attack: Tensor, sources: Tensor) -> tuple[int, Linear]:
    (depths,) = versions

    return 0, least_squares(depths, is_attack, sources)
