"""What an attacker who only sends queries achieves against one guard, with and without its monitor."""

import warnings
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from depthguard.adaptive.queries.attack import QueryAttack, Tactic
from depthguard.adaptive.queries.oracle import Client, Oracle, Watch, guarded
from depthguard.adaptive.queries.rehearsal import mildest_disguises
from depthguard.api.guard import Guard, fitted
from depthguard.data.imageset import ImageSet
from depthguard.errors import DepthguardWarning
from depthguard.evaluation import metrics
from depthguard.evaluation.cache import remembered_study
from depthguard.evaluation.evasion.study import choose_targets
from depthguard.evaluation.findings import Finding
from depthguard.evaluation.schema import ProbingStudy, QueryRuns
from depthguard.evaluation.suites import query_budget
from depthguard.monitor.basis import Basis
from depthguard.monitor.history import History
from depthguard.monitor.settings import MonitorSettings
from depthguard.numerics.noise import derive_key
from depthguard.numerics.norms import to_8_bit

Attacks = tuple[tuple[str, Tactic], ...]  # each a search and its tactic

_OPEN: Attacks = (("square", "oars"), ("nes", "oars"))
_HIDDEN: Attacks = (("nes", "oars"), ("nes", "disguise"))
_ALL_HIDDEN: Attacks = (
    *_HIDDEN,
    ("nes", "spread"),
    ("nes", "scatter"),
    ("square", "oars"),
    ("square", "disguise"),
    ("hopskipjump", "oars"),
)

_FULL_IMAGES = 50
_FULL_QUERIES = 1000

_SMALL_IMAGES = 20  # fewer would tell nothing
_SMALL_QUERIES = 300


@dataclass(frozen=True)
class ProbingPlan:
    images: int
    queries: int
    eps: float
    hidden: Attacks  # those that face the monitor
    seed: int


class CheckedProbing(ProbingStudy):
    findings: list[dict[str, Any]]  # the fields of a Finding


def probing_study(
    guard: Guard,
    images: ImageSet,
    *,
    full: bool,
    seed: int = 0,
    cache: Path | None = None,
    count: int | None = None,
) -> CheckedProbing:
    """Attack the first of the labelled ``images`` that the model has right, ``count`` of them at most."""
    plan = _full_plan(images, seed) if full else _small_plan(images, seed)

    with fitted(guard).classifier.in_use():
        targets, _, _ = choose_targets(guard, images, min(count or plan.images, plan.images))

        return remembered_study(cache, "probing", [guard], targets, plan, lambda: _run(guard, targets, plan))


def watch_of(history: History) -> Watch:
    def watch(x: Tensor, p_values: np.ndarray, clients: list[Client]) -> np.ndarray:
        return history.observe(history.signer.sign(x), p_values, clients).probing

    return watch


def attackers_basis(guard: Guard) -> Basis:
    """For the monitor on which the attacker rehearses. It is like the real one, but for its key."""
    basis = Basis.of(fitted(guard))

    return replace(basis, key=derive_key("attacker", basis.key))


def _run(guard: Guard, targets: ImageSet, plan: ProbingPlan) -> CheckedProbing:
    x = to_8_bit(targets.load())
    y = targets.y

    # A monitor warns of its limits as it starts. Here, those are findings.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DepthguardWarning)
        with_monitor = _queries_to_evade(guard, x, y, plan, is_monitored=True)

    limits = dict.fromkeys(str(item.message) for item in caught if item.category is DepthguardWarning)
    findings = [Finding("warning", "The monitor is limited", f"Cause: {text}.") for text in limits]

    # What gets past the monitor also works without it.
    without = np.minimum(_queries_to_evade(guard, x, y, plan, is_monitored=False), with_monitor)

    return CheckedProbing(
        fpr=guard.fpr,
        images=len(x),
        queries=plan.queries,
        eps=plan.eps,
        without_monitor=_summary(without),
        with_monitor=_summary(with_monitor),
        findings=[asdict(finding) for finding in findings],
    )


def _queries_to_evade(
    guard: Guard, x: Tensor, y: Tensor, plan: ProbingPlan, *, is_monitored: bool
) -> np.ndarray:
    """For each image, those of the first attack that succeeds, or infinity. Each attack starts afresh."""
    judge = guarded(guard)
    needed = np.full(len(x), np.inf)

    def new_watch(basis: Basis) -> Watch:
        return watch_of(History(basis, MonitorSettings()))

    disguises = None
    if is_monitored:
        own = attackers_basis(guard)
        disguises = mildest_disguises(lambda: new_watch(own), x, plan.eps, plan.seed)

    for search, tactic in plan.hidden if is_monitored else _OPEN:
        rows = np.flatnonzero(np.isinf(needed)).tolist()
        if not rows:
            break

        oracle = Oracle(judge, new_watch(Basis.of(fitted(guard))) if is_monitored else None)
        attack = QueryAttack(search, tactic, plan.eps, plan.queries, seed=plan.seed)
        outcomes = attack.run(oracle, x[rows], y[rows], disguises and [disguises[row] for row in rows])
        needed[rows] = [outcome.queries if outcome.success else np.inf for outcome in outcomes]

    return needed


def _summary(needed: np.ndarray) -> QueryRuns:
    evaded = np.isfinite(needed)
    median = float(np.median(needed[evaded])) if evaded.any() else None

    return QueryRuns(evaded=metrics.share_true(evaded), median_queries=median)


def _full_plan(images: ImageSet, seed: int) -> ProbingPlan:
    return ProbingPlan(_FULL_IMAGES, _FULL_QUERIES, query_budget(images.shape), _ALL_HIDDEN, seed)


def _small_plan(images: ImageSet, seed: int) -> ProbingPlan:
    return ProbingPlan(_SMALL_IMAGES, _SMALL_QUERIES, query_budget(images.shape), _HIDDEN, seed)
