"""A finished run as results.json holds it: the figures, the findings, and the sentences that follow."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import get_args

from depthguard import __version__
from depthguard.evaluation import checks
from depthguard.evaluation.advice import advice
from depthguard.evaluation.evaluation_set import EvaluationSet
from depthguard.evaluation.figures import guard_figures
from depthguard.evaluation.findings import Finding, Level
from depthguard.evaluation.guard_scores import GuardScores
from depthguard.evaluation.schema import FORMAT, GuardFigures, GuardResult, Model, Results
from depthguard.evaluation.summary import verdict


def assemble(test_set: EvaluationSet, all_scores: Sequence[GuardScores]) -> Results:
    settings = test_set.settings

    # The order of the plan, whatever order the attacks ran in.
    facts = {item.name: test_set.facts[item.name] for item in test_set.planned} | test_set.facts
    figures = {scores.name: guard_figures(scores, facts) for scores in all_scores}

    findings = test_set.findings + checks.weak_attacks(facts)
    for scores in all_scores:
        findings += _guard_findings(scores, figures[scores.name])
    findings.sort(key=lambda finding: get_args(Level).index(finding.level))

    return Results(
        format=FORMAT,
        depthguard=__version__,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        command=settings.command,
        suite=test_set.suite,
        setting=settings.setting,
        rounded=bool(settings.rounded),
        seed=int(settings.seed),
        model=_model(test_set, all_scores[0]),
        images={"clean": len(test_set.clean), "attacked": len(test_set.attacked)},
        attacks=facts,
        guards={name: _in_words(name, guard, findings) for name, guard in figures.items()},
        findings=[asdict(finding) for finding in findings],
        gate=settings.limits.judge(figures, findings) if settings.limits else None,
    )


def _guard_findings(scores: GuardScores, guard: GuardFigures) -> list[Finding]:
    name = scores.name
    at_rate = guard["headline"]
    fpr = at_rate["fpr"]

    return [
        checks.false_alarms(at_rate["false_alarms"], fpr, guard["images"]["calibration"], name),
        *scores.findings,
        *checks.benign(at_rate["benign"], fpr, name),
        *checks.uneven_classes(at_rate["classes"], scores.test_set.classifier.classes, fpr, name),
        *checks.inverted(guard["attacks"], name),
    ]


def _in_words(name: str, guard: GuardFigures, findings: Sequence[Finding]) -> GuardResult:
    failures = [finding for finding in findings if finding.level == "failure"]
    failed = [finding.title for finding in failures if finding.guard in (None, name)]

    return {**guard, "verdict": verdict(guard, failed), "advice": advice(guard, failed)}


def _model(test_set: EvaluationSet, scores: GuardScores) -> Model:
    described = scores.described["model"]
    class_names = test_set.classifier.classes

    return Model(
        source=described["source"],
        fingerprint=described["fingerprint"],
        classes=described["classes"],
        input=described["input"],
        class_names=list(class_names) if class_names else None,
        accuracy=test_set.accuracy,
        device=str(test_set.classifier.device),
    )
