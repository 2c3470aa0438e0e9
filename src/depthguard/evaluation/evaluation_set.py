"""What every guard in a run is tested on: the clean images, and the attacks made from them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from depthguard.attacks.direction import worth_attacking
from depthguard.data.imageset import ImageSet
from depthguard.data.loading import open_images, predictions, with_ids, with_labels
from depthguard.data.splits import shuffled
from depthguard.data.uploads import are_photographs
from depthguard.errors import DepthguardError
from depthguard.evaluation import attack_runs, checks, metrics
from depthguard.evaluation.attack_runs import AttackRun
from depthguard.evaluation.cache import AttackCache
from depthguard.evaluation.findings import Finding
from depthguard.evaluation.schema import AttackFacts
from depthguard.evaluation.settings import RunSettings, distinct_name
from depthguard.evaluation.suites import SUITES, Planned, norm_name, plan
from depthguard.models.classifier import Classifier
from depthguard.models.gradients import NoGradients, input_gradient
from depthguard.models.stand_ins import SAMPLE_SIZE, check_gradient_source, stand_in_for
from depthguard.numerics.norms import INF, size, to_8_bit

_FEWEST_IMAGES = 20
_CHUNK = 64


@dataclass(kw_only=True)
class EvaluationSet:
    """Made by ``prepare``. It notes the facts and findings of each attack as it runs."""

    classifier: Classifier
    settings: RunSettings
    suite: str
    cache: AttackCache
    known: Tensor  # the images that fitted or calibrated a guard, which cannot test it
    given: ImageSet  # all the user's test images
    clean: ImageSet  # those in use: the negatives
    attacked: ImageSet  # the first of these, or of those in the protected classes
    right: Tensor  # which of `attacked` the model has right
    has_photographs: bool  # files that are larger than the model's input
    accuracy: float | None
    planned: list[Planned]
    findings: list[Finding]
    facts: dict[str, AttackFacts] = field(default_factory=dict)

    @property
    def n_classes(self) -> int:
        return self.classifier.profile(self.clean.shape).n_classes

    @property
    def sample(self) -> ImageSet:
        """As many clean images as are attacked, of any class."""
        return self.clean[: len(self.attacked)]

    def generate(self, planned: Planned) -> AttackRun:
        run = attack_runs.generated(planned, self.attacked, self.right, self.cache)
        self.facts[run.name] = self._facts(run)

        return run

    def supplied(self, data: Any, number: int) -> AttackRun:
        """The user's own attacks. ``number`` names those that are not a file."""
        name = Path(data).name if isinstance(data, str | os.PathLike) else f"adversarial {number}"
        name = distinct_name(name, [*self.facts, *(item.name for item in self.planned)])

        run, findings = attack_runs.supplied(data, name, self.given, self.classifier, self.settings.rounded)
        self.findings += findings

        run = self._without_known(self._without_mistakes(run))
        self.facts[run.name] = self._facts(run)

        return run

    def originals(self, attacked: ImageSet) -> tuple[Tensor, ImageSet]:
        """Which rows were made from a test image, and those test images."""
        ids, order = self.given.ids.sort()
        position = torch.searchsorted(ids, attacked.ids.contiguous()).clamp_max(len(ids) - 1)
        found = ids[position] == attacked.ids

        return found, self.given[order[position[found]]]

    def _without_mistakes(self, run: AttackRun) -> AttackRun:
        """A mistake on the clean image is no success."""
        _, originals = self.originals(run.positives)
        if originals.labels is None or not len(originals):
            return run

        mistaken = predictions(originals, self.classifier) != originals.y

        return run.without(originals.ids[mistaken])

    def _without_known(self, run: AttackRun) -> AttackRun:
        fresh = run.without(self.known)
        n_known = len(run.tried) - len(fresh.tried)
        if not n_known:
            return run

        enough = len(fresh.tried) >= _FEWEST_IMAGES
        self.findings.append(checks.overlap(n_known, len(run.tried), enough, run.name))

        return fresh if enough else run

    def _facts(self, run: AttackRun) -> AttackFacts:
        attack = run.planned.attack if run.planned else None

        return AttackFacts(
            spec=run.planned.spec if run.planned else None,
            method=attack.name if attack else None,
            family=run.family,
            norm=norm_name(attack.norm) if attack else "supplied",
            eps=attack.eps if attack else None,
            success=metrics.share(len(run.positives), len(run.tried)),
            median_size=self._median_sizes(run.positives),
        )

    def _median_sizes(self, positives: ImageSet) -> dict[str, float] | None:
        found, originals = self.originals(positives)
        if not found.any():
            return None

        sizes = []
        for after, before in zip(positives[found].chunks(_CHUNK), originals.chunks(_CHUNK), strict=True):
            x = to_8_bit(before.load()) if self.settings.rounded else before.load()
            delta = after.load() - x
            sizes.append(torch.stack([size(delta, norm) for norm in (1, 2, INF)], 1))
        medians = torch.cat(sizes).median(0).values.tolist()

        return dict(zip(("L1", "L2", "L∞"), medians, strict=True))


def prepare(classifier: Classifier, data: Any, known: Tensor, settings: RunSettings) -> EvaluationSet:
    """Choose the test images and plan the attacks. ``known`` identifies images that a guard has seen."""
    # Shuffled, so that a limit does not take one class of a sorted folder.
    given = shuffled(with_ids(open_images(data, classifier)), settings.seed)
    if len(given) < 2:
        raise DepthguardError("the test data has one distinct image: give a few hundred")

    has_photographs = are_photographs(given, classifier)
    can_upload = has_photographs and settings.rounded
    name = settings.suite or ("uploads" if can_upload and _has_gradients(classifier, given) else "quick")

    suite = SUITES[name]
    n_classes = classifier.profile(given.shape).n_classes
    planned, findings = plan(suite, settings.attacks, given.shape, n_classes)
    planned = _runnable(planned, classifier, given, findings)

    is_known = torch.isin(given.ids, known)
    enough = not is_known.any() or int((~is_known).sum()) >= _FEWEST_IMAGES
    usable = given[~is_known] if enough else given
    findings.append(checks.overlap(int(is_known.sum()), len(given), enough))

    usual_attacked, usual_clean = suite.sizes(given.shape)
    n_attacked = settings.max_attacked or usual_attacked
    n_clean = settings.max_clean or (max(usual_clean, n_attacked) if usual_clean else None)
    clean = with_labels(usable[:n_clean], classifier)

    if given.labels is None:
        right = torch.ones(len(clean), dtype=torch.bool)
        accuracy = None
    else:
        right = predictions(clean, classifier) == clean.y
        accuracy = float(right.float().mean())
    attacked = worth_attacking(clean, classifier)[:n_attacked]
    findings += checks.labels(accuracy, n_classes)
    findings += checks.pixels(settings.rounded)

    if settings.out is not None:
        settings.out.mkdir(mode=0o700, parents=True, exist_ok=True)  # if it cannot be written, say so now

    return EvaluationSet(
        classifier=classifier,
        settings=settings,
        suite=name,
        cache=AttackCache(settings.cache, classifier, settings.seed, settings.rounded),
        known=known,
        given=given,
        clean=clean,
        attacked=attacked,
        right=right[torch.isin(clean.ids, attacked.ids)],
        has_photographs=has_photographs,
        accuracy=accuracy,
        planned=planned,
        findings=findings,
    )


def _runnable(
    planned: Sequence[Planned], classifier: Classifier, images: ImageSet, findings: list[Finding]
) -> list[Planned]:
    """The attacks that this model allows. If it rules some out, that joins the ``findings``."""
    check_gradient_source(classifier, images[:SAMPLE_SIZE].batches(classifier))
    if stand_in_for(classifier, images[:2].load(classifier.device)) is not None:
        findings.append(checks.borrowed_gradients())

    need_gradients = [item.name for item in planned if item.attack.needs_gradients]
    if not need_gradients or _has_gradients(classifier, images):
        return list(planned)

    findings.append(checks.no_gradients(need_gradients))

    return [item for item in planned if not item.attack.needs_gradients]


def _has_gradients(classifier: Classifier, images: ImageSet) -> bool:
    x = images[:2].load(classifier.device).clone().requires_grad_()
    try:
        input_gradient(classifier(x)[:, 0], x)
    except NoGradients:
        return False

    return True
