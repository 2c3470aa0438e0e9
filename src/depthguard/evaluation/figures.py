"""One guard's scores to its figures in results.json."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from depthguard.evaluation import metrics, rates
from depthguard.evaluation.edits import BENIGN
from depthguard.evaluation.guard_scores import GuardScores, Outcome
from depthguard.evaluation.schema import (
    GROUPS,
    AtRate,
    AttackFacts,
    AttackResult,
    ClassCounts,
    Count,
    EditCount,
    Family,
    Group,
    GuardFigures,
    WorstCase,
    rate_key,
)
from depthguard.evaluation.stopped import second_label, stopped_at
from depthguard.evaluation.worst_case import BestAttacks, best_attacks, most_passed

_AVERAGED_METRICS = ("auroc", "aupr", "fpr_at_95_tpr", "tnr_at_90_tpr", "tnr_at_99_tpr", "best_accuracy")
_AVERAGED_COUNTS = ("detected", "evaded")


def guard_figures(scores: GuardScores, facts: Mapping[str, AttackFacts]) -> GuardFigures:
    described = scores.described
    own_rate = described["fpr"]
    resolved, unresolved = scores.rates

    attacks = {name: _attack(scores.outcomes[name], scores, resolved) for name in facts}
    scored = {name: result for name, result in attacks.items() if result}
    families = _families(scored, facts)
    found = best_attacks(scores.outcomes, facts)
    best = most_passed(found, own_rate)

    by_rate = {
        rate_key(fpr): _at_rate(fpr, scores, facts, scored, families, most_passed(found, fpr))
        for fpr in resolved
    }

    return GuardFigures(
        detector=described["detector"],
        checksum=described["checksum"],
        fpr=own_rate,
        images=described["images"],
        has_witness=described["witness"] is not None,
        fits=len(scores.cleans),
        headline=by_rate[rate_key(rates.headline_rate(resolved))],
        rates=by_rate,
        unresolved_rates=unresolved,
        protected=described["protected"],
        false_alarms=rates.false_alarms(scores.cleans, own_rate),
        mistakes_among_false_alarms=_mistakes_among_false_alarms(scores),
        benign=_benign(scores),
        clean_against_clean_auroc=scores.null_auroc,
        attacks=attacks,
        families=families,
        groups=_groups(scored, facts),
        worst_case=_worst_case(best, scores, resolved) if best else None,
        classes=_classes(scores, own_rate),
        second_label=second_label(scores),
        weights=described["details"].get("weights"),
        time=scores.time,
        adaptive=scores.adaptive,
        probing=scores.probing,
    )


def _at_rate(
    fpr: float,
    scores: GuardScores,
    facts: Mapping[str, AttackFacts],
    attacks: Mapping[str, AttackResult],
    families: Mapping[str, Family],
    best: BestAttacks | None,
) -> AtRate:
    """``attacks`` holds those with successes. Each counts once in a mean, however many images it won."""
    caught = {name: metrics.rate_of(result["caught"][rate_key(fpr)]) for name, result in attacks.items()}

    by_family = {}
    for name, family in families.items():
        by_family[name] = float(np.mean([caught[attack] for attack in family["attacks"]]))

    worst = min(by_family, key=lambda name: by_family[name], default=None)

    return AtRate(
        fpr=fpr,
        false_alarms=rates.false_alarms(scores.cleans, fpr),
        benign={name: rates.flagged(verdicts, fpr) for name, verdicts in scores.edited.items()},
        mean_caught=float(np.mean(list(caught.values()))) if caught else None,
        worst_family=worst,
        worst_family_caught=None if worst is None else by_family[worst],
        any_attack_passes=best.passes(fpr) if best else None,
        families=by_family,
        classes=_classes(scores, fpr),
        stopped=stopped_at(fpr, scores, facts),
    )


def _mistakes_among_false_alarms(scores: GuardScores) -> Count | None:
    if scores.test_set.accuracy is None:
        return None

    clean = scores.cleans[0]
    is_wrong = clean.label != scores.test_set.clean.y.numpy()

    return metrics.share_true(is_wrong[clean.flagged])


def _attack(outcome: Outcome, scores: GuardScores, resolved: Sequence[float]) -> AttackResult | None:
    positives = outcome.positives
    if positives is None:
        return None

    signals = {}
    for name, values in positives.signals.items():
        signals[name] = float(np.nan_to_num(values).mean() - scores.usual_signals.get(name, 0))

    return {
        **metrics.separation(outcome.clean.score, positives.score, scores.test_set.settings.seed),
        "detected": metrics.share_true(positives.flagged),
        "evaded": metrics.share((~positives.flagged).sum(), len(outcome.tried)),
        "caught": {rate_key(fpr): rates.flagged(positives, fpr) for fpr in resolved},
        "trained_on": outcome.trained_on,
        "signals": signals,
    }


def _families(scored: Mapping[str, AttackResult], facts: Mapping[str, AttackFacts]) -> dict[str, Family]:
    families: dict[str, Family] = {}
    for name, result in scored.items():
        first = Family(attacks=[], successes=0, trained_on=result["trained_on"])
        family = families.setdefault(facts[name]["family"], first)
        family["attacks"].append(name)
        family["successes"] += result["detected"]["of"]

    return families


def _groups(scored: Mapping[str, AttackResult], facts: Mapping[str, AttackFacts]) -> dict[str, Group]:
    groups = {}
    for group in (*GROUPS, "all"):
        members = [result for name, result in scored.items() if group in ("all", facts[name]["norm"])]
        if members:
            groups[group] = _group(members)

    return groups


def _group(members: Sequence[Mapping[str, Any]]) -> Group:
    """Each attack counts once, however many images it won, as in HAMPER's Tables 1 and 2."""
    columns = {}
    for name in _AVERAGED_METRICS:
        columns[name] = [result[name] for result in members]
    for name in _AVERAGED_COUNTS:
        columns[name] = [result[name]["rate"] for result in members]

    return Group(
        attacks=len(members),
        mean={name: float(np.mean(values)) for name, values in columns.items()},
        std={name: float(np.std(values)) for name, values in columns.items()},
    )


def _worst_case(best: BestAttacks, scores: GuardScores, resolved: Sequence[float]) -> WorstCase:
    own_rate = scores.described["fpr"]
    counts = WorstCase(
        success=best.success(),
        detected=best.caught(own_rate),
        evaded=best.passes(own_rate),
        caught={rate_key(fpr): best.caught(fpr) for fpr in resolved},
    )

    # The scores of different guards are not on one scale.
    if len(scores.cleans) > 1:
        return counts

    separation = metrics.separation(scores.cleans[0].score, best.lowest_score, scores.test_set.settings.seed)

    return {**separation, **counts}


def _benign(scores: GuardScores) -> dict[str, EditCount]:
    counts: dict[str, EditCount] = {}
    for name, verdicts in scores.edited.items():
        trained_on = (BENIGN[name].kind if name in BENIGN else "orientation") in scores.trained_edits
        counts[name] = {**metrics.share_true(verdicts.flagged), "trained_on": trained_on}

    return counts


def _classes(scores: GuardScores, fpr: float) -> ClassCounts:
    """Counts by predicted class, with all the attacks together."""
    attacked = [outcome.positives for outcome in scores.outcomes.values() if outcome.positives is not None]
    clean = scores.cleans[0]

    def count(labels: Sequence[np.ndarray]) -> list[int]:
        joined = np.concatenate([np.empty(0, int), *labels])
        return np.bincount(joined, minlength=scores.test_set.n_classes).tolist()

    return ClassCounts(
        attacks=count([verdicts.label for verdicts in attacked]),
        detected=count([verdicts.label[verdicts.p_value <= fpr] for verdicts in attacked]),
        clean=count([clean.label]),
        false_alarms=count([clean.label[clean.p_value <= fpr]]),
    )
