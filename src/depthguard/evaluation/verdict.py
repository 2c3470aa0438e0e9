"""A guard's figures in plain words. The terminal and the report open with these."""

from collections.abc import Mapping, Sequence
from typing import Any

from depthguard.evaluation.checks import FEW_SUCCESSES
from depthguard.evaluation.suites import budget_text
from depthguard.numerics.norms import INF

ATTACKERS = {"model": "knows the model", "method": "knows the method", "file": "has the guard file"}


def verdict(guard: Mapping[str, Any], failed: Sequence[str]) -> list[str]:
    """``guard`` is an entry of the results. The first sentence is the headline."""
    alarms = f"{guard['false_alarms']['rate']:.1%} of clean images (promised: {100 * guard['fpr']:g}%)"
    if overall := guard["groups"].get("all"):
        caught = overall["mean"]["detected"]
        lines = [f"Catches {percent(caught)} of attacks that ignore the guard, and flags {alarms}."]
        lines += _static(guard)
    else:
        lines = [f"Flags {alarms}."]
        if guard["attacks"]:
            lines.append("No attack fooled the model, so detection was not measured.")
    lines.append(_adaptive(guard["adaptive"]))
    if failed:
        lines.insert(0, f"A self-check failed, so read these figures with care: {'; '.join(failed)}.")
    return lines


def percent(rate: float) -> str:
    """Rounding never turns nearly all into all, or a few into none."""
    if 0 < rate < 0.01 or 0.99 < rate < 1:
        return f"{min(max(rate, 0.001), 0.999):.1%}"
    return f"{rate:.0%}"


def _static(guard: Mapping[str, Any]) -> list[str]:
    detected = {name: item["detected"] for name, item in guard["attacks"].items() if item}
    if len(detected) < 2 or not guard["worst_case"]:
        return []
    solid = [name for name, share in detected.items() if share["of"] >= FEW_SUCCESSES] or list(detected)
    weakest, evaded = min(solid, key=lambda name: detected[name]["rate"]), guard["worst_case"]["evaded"]
    return [
        f"That is the mean over {len(detected)} attacks. It does worst on {weakest}, "
        f"where it catches {percent(detected[weakest]['rate'])}.",
        f"An attacker who tries them all on each image gets a wrong label past the guard on "
        f"{percent(evaded['rate'])} of images.",
    ]


def telling_point(study: Mapping[str, Any]) -> tuple[float, str] | None:
    """The file holder's evasion and L∞ budget where the curve levels off. None if the attack broke down."""
    result = study["norms"]["inf"]
    attacker = result["attackers"]["file"]
    if attacker["price_is_lower_bound"]:
        return None
    curve = zip(attacker["evaded"], result["budgets"], strict=True)
    rate, eps = next(point for point in curve if point[0] >= 0.9 * max(attacker["evaded"]))
    return rate, f"L∞ {budget_text(INF, eps)}"


def _adaptive(study: Mapping[str, Any] | None) -> str:
    if study is None:
        return "No attacker who knows the guard was tried. Expect one to do far better than these attacks."
    if (point := telling_point(study)) is None:
        return "The attack with the guard file was inconclusive. Assume that such an attacker gets past."
    price = price_text(study["norms"]["inf"]["attackers"]["file"])
    return (
        f"An attacker who has the guard file gets past it on {percent(point[0])} of {study['images']} images "
        f"at {point[1]}, and needs {price} the change that fools the bare model."
    )


def price_text(attacker: Mapping[str, Any]) -> str:
    return ("over " if attacker["price_is_lower_bound"] else "") + f"{attacker['price']:.1f}×"
