"""Runs that each change one thing, to find why a figure differs from HAMPER's published one."""

from collections.abc import Callable
from dataclasses import replace

import torch
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer
from torch import Tensor

import depthguard as dg
from benchmarks import common
from benchmarks.papers.aware import depth_draws, measured
from benchmarks.papers.study import Row, open_study
from depthguard.numerics.regression import least_squares

_DRAWN_FROM = 1000  # reference images: the control draws 76 times
_NEGATIVES = 300


def unchanged_twice(setup: common.Setup) -> list[float]:
    """The AUROC of attack-aware `hamper` on clean images against themselves, with one draw and with two."""
    study = open_study(setup)
    context = replace(study.context, reference=study.context.reference[:_DRAWN_FROM])
    parts = (context.clean, study.negatives)

    with study.classifier.in_use():
        draw = depth_draws(context)
        first, second = ([measured(study, part, one)[:, 0] for part in parts] for one in (draw(), draw()))

        aurocs = []
        for positives in (first, second):
            values = torch.cat([first[0], positives[0]])
            is_positive = torch.arange(len(values)) >= len(context.clean)
            score = least_squares(values, is_positive, context.clean.ids.repeat(2))
            scores = (score(part[1]).cpu().numpy() for part in (first, positives))
            aurocs.append(study.metrics(*scores, study.negatives)["auroc"])

    return aurocs


def papers_mix(setup: common.Setup, detector: str, specs: list[str], fitting: int) -> Row:
    """A blind guard that learns from all the settings that it is tested on, as the authors' does."""
    study = open_study(setup)
    mix = [study.lessons(spec, fitting) for spec in specs]

    guard = dg.Guard(study.classifier, detector)
    guard.fit(study.bench.holdout, study.bench.reference, adversarial=mix)

    return study.test(guard, specs)


def authors_regression(depths: Tensor, is_attack: Tensor) -> Callable[[Tensor], Tensor]:
    """Each row is scaled to unit length, and there is no penalty."""
    model = make_pipeline(Normalizer(), Ridge(alpha=0))
    model.fit(depths.cpu().double().numpy(), is_attack.double().numpy())

    return lambda rows: torch.from_numpy(model.predict(rows.cpu().double().numpy()))


def blind_draws(
    setup: common.Setup, specs: list[str], fitting: int, afresh: bool, as_authors: bool = False
) -> Row:
    """Blind `hamper` on the paper's mix, from its parts.

    With ``afresh``, each setting has one draw for its clean images and another for its attacks, which serve
    both to fit and to test. That is what the authors' code does. No guard can, since it is not told which
    images are attacks. With ``as_authors``, the regression is theirs too.
    """
    study = open_study(setup)
    study = replace(study, test_set=replace(study.test_set, clean=study.negatives[:_NEGATIVES]))
    context = replace(study.context, reference=study.context.reference[:_DRAWN_FROM])
    clean = context.clean[:fitting]

    with study.classifier.in_use():
        draw = depth_draws(context)
        first = draw()

        lessons = []
        tests = {}
        for spec in specs:
            attacked = study.successes(study.lessons(spec, fitting))
            positives = study.positives(spec)
            if not attacked or not positives:
                continue

            draws = (draw(), draw()) if afresh else (first, first)
            for images, measure, is_attack in zip((clean, attacked), draws, (False, True), strict=True):
                labels = torch.full((len(images),), is_attack)
                lessons.append((measured(study, images, measure)[:, 0], labels, images.ids))

            sides = zip((study.negatives, positives), draws, strict=True)
            tests[spec] = [measured(study, images, measure)[:, 0] for images, measure in sides]

        depths, labels, ids = map(torch.cat, zip(*lessons, strict=True))
        score = authors_regression(depths, labels) if as_authors else least_squares(depths, labels, ids)

        row: Row = dict.fromkeys(specs)
        for spec, sides in tests.items():
            row[spec] = study.metrics(*(score(side).cpu().numpy() for side in sides), study.positives(spec))

    return row
