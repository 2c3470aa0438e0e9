"""What each verdict stops of the attacks and of honest images, and how good the second label is."""

from collections.abc import Mapping

import numpy as np

from depthguard.api.guard import fitted
from depthguard.evaluation import metrics
from depthguard.evaluation.guard_scores import GuardScores
from depthguard.evaluation.rates import p_values
from depthguard.evaluation.schema import AttackFacts, Count, SecondLabel, Stopped
from depthguard.evaluation.worst_case import best_attacks, most_passed
from depthguard.guard.verdicts import Verdicts


def stopped_at(fpr: float, scores: GuardScores, facts: Mapping[str, AttackFacts]) -> dict[str, Stopped]:
    can_dispute = fitted(scores.guard).disputes_at(fpr) is not None
    verdicts = ("flagged", "disputed", "either") if can_dispute else ("flagged", "either")

    return {which: _stopped(which, fpr, scores, facts) for which in verdicts}


def second_label(scores: GuardScores) -> SecondLabel | None:
    clean = scores.cleans[0]
    if clean.second_label is None:
        return None

    attacks = {
        name: metrics.share_true(outcome.truths == outcome.positives.second_label)
        for name, outcome in scores.outcomes.items()
        if outcome.positives is not None and outcome.truths is not None
    }
    if scores.test_set.accuracy is None or clean.dispute_p_value is None:
        return SecondLabel(attacks=attacks, accuracy=None)

    answers = np.where(clean.dispute_p_value <= scores.advised_rate, clean.second_label, clean.label)
    return SecondLabel(
        attacks=attacks, accuracy=metrics.share_true(answers == scores.test_set.clean.y.numpy())
    )


def _stopped(which: str, fpr: float, scores: GuardScores, facts: Mapping[str, AttackFacts]) -> Stopped:
    truths = scores.test_set.clean.y.numpy()

    def of_all(verdicts: Verdicts) -> Count:
        return metrics.share_true(p_values(verdicts, which) <= fpr)

    def of_right_answers(verdicts: Verdicts) -> Count:
        is_right = verdicts.label == truths[: len(verdicts)]
        return metrics.share_true(p_values(verdicts, which)[is_right] <= fpr)

    attacks = {}
    members: dict[str, list[float]] = {}
    for name, one in facts.items():
        if (positives := scores.outcomes[name].positives) is not None:
            attacks[name] = of_all(positives)
            members.setdefault(one["family"] if one["spec"] else name, []).append(
                metrics.rate_of(attacks[name])
            )

    families = {family: float(np.mean(shares)) for family, shares in members.items()}
    best = most_passed(best_attacks(scores.outcomes, facts, which), fpr)

    return Stopped(
        clean=of_all(scores.cleans[0]),
        right_answers=of_right_answers(scores.cleans[0]),
        edits={name: of_right_answers(verdicts) for name, verdicts in scores.edited.items()},
        honest={name: of_all(verdicts) for name, verdicts in scores.honest.items()},
        attacks=attacks,
        families=families,
        mean_caught=float(np.mean(list(families.values()))) if families else None,
        worst_family=min(families, key=families.__getitem__, default=None),
        any_attack_passes=best.passes(fpr) if best else None,
    )
