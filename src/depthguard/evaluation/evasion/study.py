"""What each attacker achieves against one guard, as JSON values for the report."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from depthguard.adaptive import attackers
from depthguard.adaptive.attackers import EvasionProblem
from depthguard.adaptive.attempts import QUICK, THOROUGH
from depthguard.adaptive.defence import Defence
from depthguard.adaptive.evasions import Evasions
from depthguard.adaptive.search import judge
from depthguard.api.guard import Guard, fitted
from depthguard.attacks.direction import merged_labels, worth_attacking
from depthguard.data.imageset import ImageSet
from depthguard.errors import DepthguardError
from depthguard.evaluation.cache import remembered_study
from depthguard.evaluation.evasion import checks, price
from depthguard.evaluation.findings import Finding
from depthguard.evaluation.schema import AdaptiveStudy, Attacker, NormStudy
from depthguard.evaluation.suites import norm_name
from depthguard.numerics.norms import INF, to_8_bit
from depthguard.progress import track

_MOST_FOR_COPY = 4000  # images on which the second attacker fits
# The small run's images × steps × activations in the model: about 32 × 40 for a ResNet-20 on CIFAR-10.
_SMALL_WORK = 6.3e8


@dataclass(frozen=True)
class AdaptivePlan:
    images: int
    steps: int
    norms: tuple[float, ...]
    thorough: bool  # several attempts on each image, and a second static attack
    checked: bool  # with every self-check
    knows_method: bool = False  # with that attacker too


_FULL_PLAN = AdaptivePlan(images=200, steps=60, norms=(INF, 2.0), thorough=True, checked=True)


class CheckedStudy(AdaptiveStudy):
    findings: list[dict[str, Any]]  # the fields of a Finding


def study(
    guard: Guard,
    images: ImageSet,
    *,
    full: bool,
    seed: int = 0,
    cache: Path | None = None,
    count: int | None = None,
    steps: int | None = None,
    norms: Sequence[float] | None = None,
    thorough: bool | None = None,
    own: Guard | None = None,
    knows_method: bool = True,
) -> CheckedStudy:
    """Attack the first of the labelled ``images`` that the model has right.

    The full study adds L2, the self-checks, and the attacker who knows the method. That one fits a guard on
    the images that are not attacked, unless given one as ``own``. The other options override
    what ``full`` implies. A result is kept in the folder ``cache``.
    """
    usual = _FULL_PLAN if full else _small_plan(guard, images)
    most = math.ceil(len(images) / 2) if full and own is None else len(images)
    plan = AdaptivePlan(
        images=min(count or usual.images, most),
        steps=steps or usual.steps,
        norms=tuple(map(float, norms or usual.norms)),
        thorough=usual.thorough if thorough is None else thorough,
        checked=full,
        knows_method=full and knows_method,
    )

    with fitted(guard).classifier.in_use():
        guards = [guard] if own is None else [guard, own]
        run = partial(_run, guard, own, images, plan, seed)

        return remembered_study(cache, "adaptive", guards, _used(guard, images, plan), (plan, seed), run)


def _run(guard: Guard, own: Guard | None, images: ImageSet, plan: AdaptivePlan, seed: int) -> CheckedStudy:
    targets, rest, accuracy = choose_targets(guard, images, plan.images)
    x = to_8_bit(targets.load(guard.classifier.device))
    y = targets.y.to(guard.classifier.device)

    findings = []
    if plan.knows_method and own is None:
        try:
            own = attackers.own_guard(guard).fit(rest[:_MOST_FOR_COPY])
        except DepthguardError as error:
            text = f"They could not fit a guard on the {len(rest)} images that were not attacked ({error})."
            findings.append(Finding("warning", "No attacker who knows the method", text))

    rounds = THOROUGH if plan.thorough else QUICK
    norms = {}
    for norm in track(plan.norms, "Attacking the guard", len(plan.norms)):
        problem = EvasionProblem(Defence.of(guard), x, y, norm, rounds, plan.steps, seed)
        result, noted = _in_one_norm(guard, own, problem, plan, accuracy)

        norms[f"{norm:g}"] = result
        findings += [replace(finding, title=f"{finding.title} ({norm_name(norm)})") for finding in noted]

    return CheckedStudy(
        fpr=guard.fpr,
        images=len(x),
        steps=plan.steps,
        full=plan.checked,
        norms=norms,
        findings=[asdict(finding) for finding in findings],
    )


def _in_one_norm(
    guard: Guard, own: Guard | None, problem: EvasionProblem, plan: AdaptivePlan, accuracy: float
) -> tuple[NormStudy, list[Finding]]:
    bare = attackers.bare_model(problem)
    typical = _median_size(bare, problem.norm)
    if math.isinf(typical):
        raise DepthguardError(
            "the adaptive attack cannot fool the bare model on half of the images, even with no bound: "
            "its gradients are of no use, so try `attack --against` with adaptive:method=square"
        )
    budgets = price.doubling_budgets(problem.norm, typical, problem.x[0].numel())

    # Each attacker starts from what the one before has found.
    found = {"model": attackers.knows_model(problem, bare, budgets, robust=plan.thorough)}
    if own is not None:
        found["method"] = attackers.knows_method(problem, bare, budgets, own, found["model"])
    best = attackers.has_file(problem, bare, budgets, found.get("method", found["model"]))
    found["file"] = best

    findings = [checks.zero_gradients(problem, bare)]
    if plan.checked:
        findings += checks.fixed_budgets(problem, budgets, bare, best)
        findings.append(checks.black_box(problem, budgets, best))
        findings.append(checks.tramer(problem, budgets, bare, best, accuracy))

    # The guard itself has the last word on every evasion.
    for evasions in found.values():
        evasions.size = torch.where(judge(guard, evasions.images, problem.y), evasions.size, INF)
    bare.size = torch.minimum(bare.size, best.size)  # an evasion fools the model too

    return _summary(found, bare, budgets, problem.norm), findings


def _summary(found: dict[str, Evasions], bare: Evasions, budgets: list[float], norm: float) -> NormStudy:
    def shares(evasions: Evasions) -> list[float]:
        return [int(evasions.within(eps).sum()) / len(evasions.size) for eps in budgets]

    bare_median = _median_size(bare, norm)
    least = price.just_under(found["file"].size, norm)

    by_attacker = {}
    for name, evasions in found.items():
        lower_ends = torch.maximum(least, price.budget_under(evasions.size, budgets))
        median = price.median(lower_ends, evasions.size)
        capped = min(median, budgets[-1])
        by_attacker[name] = Attacker(
            evaded=shares(evasions),
            median=capped,
            price=round(capped / bare_median, 4),
            price_is_lower_bound=median > budgets[-1],
        )

    return NormStudy(budgets=budgets, bare_median=bare_median, fooled=shares(bare), attackers=by_attacker)


def _median_size(evasions: Evasions, norm: float) -> float:
    return price.median(price.just_under(evasions.size, norm), evasions.size)


def choose_targets(guard: Guard, images: ImageSet, count: int) -> tuple[ImageSet, ImageSet, float]:
    """The first images to attack, those after them, and the model's accuracy up to there.

    They are those that the model has right and, if classes are protected, of those classes, merged.
    """
    classifier = fitted(guard).classifier
    is_wanted = torch.isin(images.y, worth_attacking(images, classifier).y)

    right = torch.zeros(0, dtype=torch.bool)
    for chunk in images.chunks(classifier.profile(images.shape).batch_size):
        labels = classifier(to_8_bit(chunk.load(classifier.device))).argmax(1).cpu()
        right = torch.cat([right, labels == chunk.y])
        right &= is_wanted[: len(right)]
        if right.sum() >= count:
            break

    rows = right.nonzero()[:count, 0]
    if not len(rows):
        raise DepthguardError("the model has none of these images right: check the labels, mean and std")
    seen = int(rows[-1]) + 1

    targets = replace(images[rows], labels=merged_labels(images.y[rows], classifier.protected))

    return targets, images[seen:], len(rows) / int(is_wanted[:seen].sum())


def _used(guard: Guard, images: ImageSet, plan: AdaptivePlan) -> ImageSet:
    """The images that a study depends on: up to its last target, and those for the attacker's copy."""
    _, rest, _ = choose_targets(guard, images, plan.images)
    for_copy = _MOST_FOR_COPY if plan.knows_method else 0

    return images[: len(images) - len(rest) + for_copy]


def activations(guard: Guard, images: ImageSet) -> int:
    """In the model, for one image. They stand for the cost of a pass."""
    layers = guard.classifier.profile(images.shape).layers

    return sum(math.prod(layer.shape) for layer in layers) or 250 * math.prod(images.shape)


def _small_plan(guard: Guard, images: ImageSet) -> AdaptivePlan:
    """Fewer images and steps for a larger model. Its size decides, not the clock, so a run repeats."""
    work = _SMALL_WORK / activations(guard, images)
    steps = min(max(round(work / 16), 15), 40)
    count = min(max(round(work / steps), 6), 64)

    return AdaptivePlan(images=count, steps=steps, norms=(INF,), thorough=False, checked=False)
