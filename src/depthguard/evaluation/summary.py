"""A guard's figures in plain words."""

from collections.abc import Sequence
from statistics import mean

from depthguard.evaluation.checks import FEW_SUCCESSES
from depthguard.evaluation.metrics import rate_of
from depthguard.evaluation.rates import HEADLINE_RATE
from depthguard.evaluation.schema import GuardFigures, ProbingStudy, rate_key
from depthguard.evaluation.wording import percent, price_text, query_limits, rate_text, telling_point


def verdict(guard: GuardFigures, failed: Sequence[str]) -> list[str]:
    """The first sentence is the headline, unless a self-check has ``failed``. All are at the advised rate."""
    stopped = guard["headline"]["stopped"]

    lines = []
    if failed:
        lines.append(f"A self-check failed, so read these figures with care: {'; '.join(failed)}.")

    if guard["groups"]:
        lines += _detection(guard)
    elif guard["attacks"]:
        lines.append("No attack fooled the model, so detection was not measured.")

    flagged = stopped["flagged"]["clean"]
    lines.append(
        f"Flags {rate_of(flagged):.1%} of {flagged['of']:,} clean images "
        f"(promised: {rate_text(guard['headline']['fpr'])})."
    )
    if "disputed" in stopped:
        lines.append(
            f"Disputes {rate_of(stopped['disputed']['clean']):.1%} of them, and "
            f"{rate_of(stopped['disputed']['right_answers']):.1%} of those that the model has right."
        )
    lines += _second_label(guard)

    if guard["protected"]:
        lines.append(f"Only attacks out of the protected classes count: {', '.join(guard['protected'])}.")
    if guard["probing"]:
        lines.append(_probing(guard["probing"]))
    lines.append(_adaptive(guard))

    return lines


def _detection(guard: GuardFigures) -> list[str]:
    stopped = guard["headline"]["stopped"]
    either = stopped["either"]
    rate = rate_text(guard["headline"]["fpr"])

    headline = (
        f"Stops {percent(either['mean_caught'] or 0)} of attacks that ignore the guard at {rate} false alarms"
    )
    if len(either["families"]) > 1:
        worst = str(either["worst_family"])
        headline += f", and {percent(either['families'][worst])} of the worst family, {worst}"
        if worst in guard["families"] and guard["families"][worst]["successes"] < FEW_SUCCESSES:
            headline += f" (of only {guard['families'][worst]['successes']} successes)"
    lines = [f"{headline}."]

    if "disputed" in stopped:
        flagged, disputed = (percent(stopped[which]["mean_caught"] or 0) for which in ("flagged", "disputed"))
        lines.append(f"It flags {flagged} and disputes {disputed}.")

    if needed := guard["unresolved_rates"].get(rate_key(HEADLINE_RATE)):
        lines.append(
            f"{rate} stands in for {rate_text(HEADLINE_RATE)}, which needs {needed} calibration images "
            f"where the guard has {guard['images']['calibration']}."
        )

    passes = either["any_attack_passes"]
    if len(either["attacks"]) > 1 and passes:
        lines.append(
            "An attacker who has the model and tries them all on each image gets a wrong label past the "
            f"guard on {percent(rate_of(passes))} of {passes['of']:,} images."
        )

    return [
        *lines,
        f"The mean AUROC of the attack score is {100 * guard['groups']['all']['mean']['auroc']:.1f}.",
    ]


def _second_label(guard: GuardFigures) -> list[str]:
    second = guard["second_label"]
    if second is None or not second["attacks"]:
        return []

    right = mean(map(rate_of, second["attacks"].values()))
    text = f"Its second label is right on {percent(right)} of the attacks"
    if second["accuracy"]:
        text += (
            f", and a service that takes it where it disputes is {rate_of(second['accuracy']):.1%} accurate"
        )

    return [f"{text}."]


def _probing(study: ProbingStudy) -> str:
    alone = study["without_monitor"]["evaded"]["count"]
    monitored = study["with_monitor"]["evaded"]["count"]

    return (
        f"An attacker with {query_limits(study)} gets past it on {alone} of "
        f"{study['images']} images, and on {monitored} with the monitor (serve --monitor)."
    )


def _adaptive(guard: GuardFigures) -> str:
    study = guard["adaptive"]
    if study is None:
        return "No attacker who knows the guard was tried. Expect one to do far better than these attacks."

    point = telling_point(study)
    if point is None:
        return "The attack with the guard file was inconclusive. Assume that such an attacker gets past."

    evaded, budget = point
    price = price_text(study["norms"]["inf"]["attackers"]["file"])

    return (
        f"An attacker who has the guard file gets past it on {percent(evaded)} "
        f"of {study['images']} images at {budget}, and needs {price} the change that fools the bare model."
    )
