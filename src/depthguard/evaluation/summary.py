"""A guard's figures in plain words."""

from collections.abc import Sequence

from depthguard.evaluation.checks import FEW_SUCCESSES
from depthguard.evaluation.metrics import rate_of
from depthguard.evaluation.rates import HEADLINE_RATE
from depthguard.evaluation.schema import GuardFigures, ProbingStudy, rate_key
from depthguard.evaluation.wording import percent, price_text, query_limits, rate_text, telling_point


def verdict(guard: GuardFigures, failed: Sequence[str]) -> list[str]:
    """The first sentence is the headline, unless a self-check has ``failed``."""
    lines = []
    if failed:
        lines.append(f"A self-check failed, so read these figures with care: {'; '.join(failed)}.")

    if guard["groups"]:
        lines += _detection(guard)
    else:
        alarms = rate_of(guard["false_alarms"])
        lines.append(f"Flags {alarms:.1%} of clean images (promised: {rate_text(guard['fpr'])}).")
        if guard["attacks"]:
            lines.append("No attack fooled the model, so detection was not measured.")

    if guard["protected"]:
        lines.append(f"Only attacks out of the protected classes count: {', '.join(guard['protected'])}.")

    mistakes = guard["mistakes_among_false_alarms"]
    if mistakes and mistakes["of"]:
        lines.append(
            f"The model had {mistakes['count']} of the {mistakes['of']} flagged clean images wrong anyway "
            f"({percent(rate_of(mistakes))})."
        )

    if guard["probing"]:
        lines.append(_probing(guard["probing"], guard["fpr"]))
    lines.append(_adaptive(guard))

    return lines


def _detection(guard: GuardFigures) -> list[str]:
    headline = guard["headline"]
    overall = guard["groups"]["all"]
    rate = rate_text(headline["fpr"])

    lines = [_headline(guard)]

    needed = guard["unresolved_rates"].get(rate_key(HEADLINE_RATE))
    if needed:
        lines.append(
            f"{rate} stands in for {rate_text(HEADLINE_RATE)}, which needs {needed} calibration images "
            f"where the guard has {guard['images']['calibration']}."
        )

    area = f"{100 * overall['mean']['auroc']:.1f}"
    if overall["attacks"] == 1:
        lines.append(f"The AUROC is {area}.")
    else:
        lines.append(f"That is the mean over {overall['attacks']} attacks, whose mean AUROC is {area}.")
        lines.append(_worst_attack(guard))

    passes = headline["any_attack_passes"]
    if overall["attacks"] > 1 and passes:
        lines.append(
            f"At {rate}, an attacker who tries them all on each image gets a wrong label past the guard on "
            f"{percent(rate_of(passes))} of {passes['of']:,} images."
        )

    lines.append(
        f"At its own rate of {rate_text(guard['fpr'])}, it flags {rate_of(guard['false_alarms']):.1%} of "
        f"clean images and catches {percent(overall['mean']['detected'])} of attacks."
    )

    return lines


def _headline(guard: GuardFigures) -> str:
    headline = guard["headline"]
    text = (
        f"Catches {percent(headline['mean_caught'] or 0)} of attacks that ignore the guard "
        f"at {rate_text(headline['fpr'])} false alarms"
    )
    if len(guard["families"]) == 1:
        return f"{text}."

    worst = percent(headline["worst_family_caught"] or 0)

    return f"{text}, and {worst} of the worst family, {headline['worst_family']}."


def _worst_attack(guard: GuardFigures) -> str:
    """A family's mean can hide one of its members."""
    key = rate_key(guard["headline"]["fpr"])
    caught = {name: result["caught"][key] for name, result in guard["attacks"].items() if result}

    worst = min(caught, key=lambda name: rate_of(caught[name]))
    successes = caught[worst]["of"]
    caveat = f" of only {successes}" if successes < FEW_SUCCESSES else ""

    return f"It does worst on {worst}, where it catches {percent(rate_of(caught[worst]))}{caveat}."


def _probing(study: ProbingStudy, fpr: float) -> str:
    alone = study["without_monitor"]["evaded"]["count"]
    monitored = study["with_monitor"]["evaded"]["count"]

    return (
        f"At {rate_text(fpr)}, an attacker with {query_limits(study)} gets past it on {alone} of "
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
        f"At {rate_text(guard['fpr'])}, an attacker who has the guard file gets past it on {percent(evaded)} "
        f"of {study['images']} images at {budget}, and needs {price} the change that fools the bare model."
    )
