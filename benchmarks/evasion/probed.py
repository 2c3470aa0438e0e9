"""The guard, images and monitors that `probing` attacks."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

import depthguard as dg
from benchmarks import common
from benchmarks.evasion.blacklight import Blacklight
from depthguard.adaptive.queries.disguises import Disguise
from depthguard.adaptive.queries.oracle import Judge, Judged, Watch, guarded, unguarded
from depthguard.adaptive.queries.rehearsal import mildest_disguises
from depthguard.attacks.problem import Problem
from depthguard.attacks.registry import Attack
from depthguard.data.imageset import ImageSet
from depthguard.data.loading import open_images
from depthguard.evaluation.evasion.probing import attackers_basis, watch_of
from depthguard.evaluation.evasion.study import choose_targets
from depthguard.evaluation.suites import query_budget
from depthguard.monitor.basis import Basis
from depthguard.monitor.history import History
from depthguard.monitor.settings import MonitorSettings
from depthguard.numerics.noise import Noise, image_ids
from depthguard.numerics.norms import to_8_bit

PHOTOS = "photos"
FPR = 0.01
HOLDOUT = 1600


@dataclass(frozen=True)
class Source:
    data: str
    model: str  # for the photographs
    detector: str  # or a stored guard
    honest: int  # the last test images; the first are attacked
    dev: bool
    device: str
    cache: Path

    def __str__(self) -> str:
        model = f" {self.model}" if self.data == PHOTOS else ""
        rows = "fitting" if self.dev else "test"

        return f"{self.data}{model}, {self.detector}, {self.honest} honest, {rows} rows"


@dataclass(frozen=True)
class Scene:
    guard: dg.Guard
    judge: Judge
    test: ImageSet
    honest: Tensor
    honest_p_values: np.ndarray

    @property
    def eps(self) -> float:
        return query_budget(self.test.shape)

    def targets(self, count: int) -> tuple[Tensor, Tensor]:
        """The first test images that the model has right, and their labels."""
        images, _, _ = choose_targets(self.guard, self.test, count)

        return to_8_bit(images.load()), images.y


class Remembering:
    """A judge that scores each image once. Until it is marked, an attack is the same under every defence."""

    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self.known: dict[int, tuple[Judged, int]] = {}

    def __call__(self, x: Tensor) -> Judged:
        ids = image_ids(x).tolist()
        new = [row for row, image_id in enumerate(ids) if image_id not in self.known]

        if new:
            judged = self.judge(x[new])
            for place, row in enumerate(new):
                self.known[ids[row]] = judged, place

        found = [self.known[image_id] for image_id in ids]
        columns = []
        for column in range(len(Judged._fields)):
            columns.append(torch.stack([judged[column][place] for judged, place in found]))

        return Judged(*columns)


@cache
def scene_of(source: Source) -> Scene:
    guard, test = _photos(source) if source.data == PHOTOS else _arrays(source)
    judge = Remembering(guarded(guard))

    cut = max(len(test) - source.honest, len(test) // 10)
    honest = to_8_bit(test[cut:].load())

    return Scene(guard, judge, test[:cut], honest, guarded(guard)(honest).p_value.numpy())


def new_watch(defence: str, basis: Basis) -> Watch:
    return watch_of(Blacklight(basis) if defence == "blacklight" else History(basis, MonitorSettings()))


@cache
def rehearsed(source: Source, defence: str, images: int) -> list[Disguise]:
    scene = scene_of(source)
    own = attackers_basis(scene.guard)
    x, _ = scene.targets(images)

    return mildest_disguises(lambda: new_watch(defence, own), x, scene.eps, seed=0)


class _Enough(Exception):
    """Stops an attack from inside its model."""


@cache
def first_queries(source: Source, search: str, runs: int, count: int) -> list[Tensor]:
    """What a plain attack sends for each of ``runs`` images, in 8 bits: ``count`` queries at most."""
    scene = scene_of(source)
    x, y = scene.targets(runs)
    spec = search if search == "hopskipjump" else f"{search}:eps={scene.eps}"

    # On small images the guard is far quicker in batches, so it judges the queries later.
    judge = scene.judge if source.data == PHOTOS else unguarded(scene.guard.classifier)

    return [_record(judge, spec, x[[row]], y[[row]], count) for row in range(len(x))]


def _record(judge: Judge, spec: str, x: Tensor, y: Tensor, count: int) -> Tensor:
    sent: list[Tensor] = []

    def recording_model(images: Tensor) -> Tensor:
        if len(sent) >= count:
            raise _Enough

        sent.extend(to_8_bit(images))
        return judge(to_8_bit(images)).logits

    attack = Attack.parse(spec).for_images(x.shape[1:])
    with suppress(_Enough):
        attack.method.function(Problem(recording_model, x, y, Noise.of(x, 0), True), **attack.options)

    return torch.stack(sent[:count])


def _arrays(source: Source) -> tuple[dg.Guard, ImageSet]:
    bench = common.load(source.data, source.device)
    test = common.rows(bench.holdout, slice(HOLDOUT, None)) if source.dev else bench.test
    holdout = common.first(bench.holdout, HOLDOUT)
    guard = common.guard(bench.classifier, source.detector, holdout, bench.reference, FPR, cache=source.cache)

    return guard, open_images(test, bench.classifier)


def _photos(source: Source) -> tuple[dg.Guard, ImageSet]:
    """Half of them fit and calibrate the guard, and the rest test it."""
    classifier = dg.load_classifier(source.model, device=source.device)
    labelled = common.photos()
    if source.dev:
        labelled = labelled[: len(labelled) // 2]
    cut = len(labelled) * 3 // 4 if source.dev else len(labelled) // 2

    with TemporaryDirectory() as scratch:
        holdout = common.write_table(Path(scratch, "holdout.csv"), ["file", "label"], labelled[:cut])
        test = common.write_table(Path(scratch, "test.csv"), ["file", "label"], labelled[cut:])

        guard = common.guard(classifier, source.detector, holdout, None, FPR, cache=source.cache)

        return guard, open_images(test, classifier)
