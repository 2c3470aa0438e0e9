"""Filling the report's template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from depthguard.evaluation import metrics, wording
from depthguard.evaluation.guard_scores import GuardScores
from depthguard.evaluation.report import charts, gallery
from depthguard.evaluation.report.charts import Chart
from depthguard.evaluation.report.gallery import Exhibit
from depthguard.evaluation.schema import (
    GROUPS,
    AttackFacts,
    ClassCounts,
    Count,
    GuardResult,
    Results,
    rate_key,
)
from depthguard.evaluation.suites import SETTINGS, norm_name

_MOST_CLASSES = 20


@dataclass(frozen=True)
class Section:
    """What the page shows of one guard, beyond the figures in the results."""

    charts: list[Chart]
    evasion: list[Chart]
    missed: list[Exhibit]
    false_alarms: list[Exhibit]
    caught: list[Exhibit]
    signals: dict[str, dict[str, float]]  # by attack
    hit_classes: list[int]
    class_alarms: dict[int, Count]
    weights: dict[str, tuple[float, float]]  # each layer's mean and deviation


def render(results: Results, all_scores: Sequence[GuardScores]) -> str:
    guards = results["guards"]
    sections = {}
    for scores in all_scores:
        sections[scores.name] = _section(scores, guards[scores.name], results["attacks"])

    any_scored = any(guard["groups"] for guard in guards.values())
    template = _environment(results["model"]["class_names"]).get_template("report.html")

    return template.render(
        results,
        sections=sections,
        scatter=charts.auroc_against_fpr(guards) if any_scored else None,
        GROUPS=GROUPS,
        SETTINGS=SETTINGS,
        ATTACKERS=wording.ATTACKERS,
    )


def _environment(class_names: Sequence[str] | None) -> Environment:
    environment = Environment(
        loader=PackageLoader("depthguard.evaluation.report", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "points": lambda share: "–" if share is None else f"{100 * share:.1f}",
        "percent": wording.percent,
        "rate": wording.rate_text,
        "rate_key": rate_key,
        "unresolved": wording.unresolved_text,
        "stopped_rows": wording.stopped_rows,
        "price": wording.price_text,
        "query_limits": wording.query_limits,
        "telling_point": wording.telling_point,
        "norm": lambda norm: norm_name(float(norm)),
        "class_name": lambda index: class_names[index] if class_names else str(index),
    }

    return environment


def _section(scores: GuardScores, guard: GuardResult, facts: Mapping[str, AttackFacts]) -> Section:
    scored = {name: result for name, result in guard["attacks"].items() if result}
    outcomes = {name: scores.outcomes[name] for name in scored}

    plots = []
    if outcomes:
        plots.append(charts.roc_curves(outcomes, facts, guard["headline"]["fpr"]))
        plots.append(charts.distributions(outcomes, facts))
    plots += charts.against_budget(guard["attacks"], facts)

    weights = guard["weights"] or {}

    return Section(
        charts=plots,
        evasion=charts.evasion(guard["adaptive"]) if guard["adaptive"] else [],
        missed=gallery.attacks(scores, flagged=False),
        false_alarms=gallery.false_alarms(scores),
        caught=gallery.attacks(scores, flagged=True),
        signals={name: result["signals"] for name, result in scored.items() if result["signals"]},
        hit_classes=_hit_classes(guard["headline"]["classes"]["attacks"]) if scored else [],
        class_alarms=_class_alarms(guard["headline"]["classes"]),
        weights={layer: (float(np.mean(row)), float(np.std(row))) for layer, row in weights.items()},
    )


def _hit_classes(attacks: Sequence[int]) -> list[int]:
    """All the classes, or of many, those that attacks land in most and least."""
    if len(attacks) <= _MOST_CLASSES:
        return list(range(len(attacks)))

    hit = [index for index, count in enumerate(attacks) if count]
    hit.sort(key=lambda index: -attacks[index])
    half = _MOST_CLASSES // 2

    return hit[:half] + hit[half:][-half:]


def _class_alarms(classes: ClassCounts) -> dict[int, Count]:
    """Every class that was predicted, or of many, those whose rate is most surely high."""
    alarms = {}
    for index, clean in enumerate(classes["clean"]):
        if clean:
            alarms[index] = metrics.share(classes["false_alarms"][index], clean)
    if len(alarms) <= _MOST_CLASSES:
        return alarms

    highest = sorted(alarms, key=lambda index: -alarms[index]["interval"][0])[:_MOST_CLASSES]

    return {index: alarms[index] for index in highest}
