"""The decision: block on a guard, review with it, or do not rely on it. docs/evaluation.md has the rule."""

from collections.abc import Sequence

from depthguard.evaluation.checks import FEW_SUCCESSES
from depthguard.evaluation.metrics import rate_of
from depthguard.evaluation.rates import HEADLINE_RATE
from depthguard.evaluation.schema import Advice, AtRate, Count, GuardFigures, rate_key
from depthguard.evaluation.wording import percent, rate_text

# Shares of the attacks that either verdict stops, as a mean over families and in the worst one.
_MEAN_TO_BLOCK = 0.9
_WORST_TO_BLOCK = 0.7
_MEAN_TO_REVIEW = 0.5
_MOST_LOST_TO_BLOCK = 0.05  # of any kind of honest traffic, beyond doubt

_ACTIONS = {"block": "Block on it", "review": "Review with it", "do not rely": "Do not rely on it"}


def advice(guard: GuardFigures, failed: Sequence[str]) -> Advice:
    """The decision, its reason, and the next step, all at the headline's rate."""
    at_rate = guard["headline"]
    fpr = at_rate["fpr"]
    decision, reason, step = _decided(guard, failed)

    action = _ACTIONS[decision]
    if decision != "do not rely":
        setting = "as it is set now" if fpr == guard["fpr"] else f"with --fpr {fpr:g}"
        action += f", at {rate_text(fpr)} false alarms, {setting}"

    lines = [f"{action}.", reason, *_most_past(guard), f"Next: {step}."]
    if needed := guard["unresolved_rates"].get(rate_key(HEADLINE_RATE)):
        lines.append(f"For {rate_text(HEADLINE_RATE)}, calibrate it on at least {needed} clean images.")

    caught_nothing = at_rate["stopped"]["either"]["mean_caught"] == 0
    return Advice(decision=decision, fpr=None if caught_nothing else fpr, text=lines)


def _decided(guard: GuardFigures, failed: Sequence[str]) -> tuple[str, str, str]:
    either = guard["headline"]["stopped"]["either"]
    mean = either["mean_caught"]

    if failed:
        return "do not rely", f"A self-check failed: {'; '.join(failed)}.", "mend that, and evaluate again"
    if mean is None:
        return "do not rely", "What it catches was not measured.", "give --suite, --attack or --adversarial"

    worst = str(either["worst_family"])
    least = either["families"][worst]
    caught = f"It stops {_beside(mean, _MEAN_TO_REVIEW, _MEAN_TO_BLOCK)} of the attacks"
    if len(either["families"]) > 1:
        caught += f", and {_beside(least, _WORST_TO_BLOCK)} of the worst family, {worst}"

    if mean < _MEAN_TO_REVIEW:
        return (
            "do not rely",
            f"{caught}; to review with, it needs {_MEAN_TO_REVIEW:.0%}.",
            _to_catch_more(guard),
        )
    if mean < _MEAN_TO_BLOCK or least < _WORST_TO_BLOCK:
        needs = f"to block on, it needs {_MEAN_TO_BLOCK:.0%}, and {_WORST_TO_BLOCK:.0%} of every family"
        return "review", f"{caught}; {needs}.", _to_catch_more(guard)

    if lost := _honest_losses(guard["headline"]):
        name, count = max(lost.items(), key=lambda item: rate_of(item[1]))
        reason = f"{caught}, but also {percent(rate_of(count))} of honest images: {name}."
        return "review", reason, "if you expect such images, add some to the holdout, and fit again"
    if sum(count["of"] for count in either["attacks"].values()) < FEW_SUCCESSES:
        return "review", f"{caught}, but under {FEW_SUCCESSES} succeeded.", "attack more images"

    return "block", f"{caught}.", "run it on live traffic with --log, and block once `review` agrees"


def _beside(share: float, *needed: float) -> str:
    """Rounding never lifts a share to what it falls short of."""
    is_lifted = any(share < bar and percent(share) == percent(bar) for bar in needed)

    return f"just under {percent(share)}" if is_lifted else percent(share)


def _honest_losses(at_rate: AtRate) -> dict[str, Count]:
    """The user's own sets have no labels, so a dispute there may be right. Only their flags count."""
    either = at_rate["stopped"]["either"]
    counts = {"clean": either["right_answers"], **either["edits"], **at_rate["stopped"]["flagged"]["honest"]}

    return {name: count for name, count in counts.items() if count["interval"][0] > _MOST_LOST_TO_BLOCK}


def _most_past(guard: GuardFigures) -> list[str]:
    """An attack that seldom fools the model matters little, however seldom it is caught."""
    passed = {}
    for name, count in guard["headline"]["stopped"]["either"]["attacks"].items():
        result = guard["attacks"][name]
        assert result is not None
        passed[name] = (count["of"] - count["count"], result["evaded"]["of"])

    if not any(count for count, _ in passed.values()):
        return []

    name = max(passed, key=lambda name: passed[name][0] / max(passed[name][1], 1))
    return ["The attack that gets the most images past is {}: {} of {}.".format(name, *passed[name])]


def _to_catch_more(guard: GuardFigures) -> str:
    if not guard["detector"].startswith("fusion") or guard["detector"].startswith("fusion-clean"):
        return "fit the detector fusion"
    if "disputed" not in guard["headline"]["stopped"]:
        return "fit on more images, with labels, so that it can dispute wrong answers"
    if not guard["has_witness"]:
        return "fit with --witness hf:facebook/dinov2-small, and your training images as --reference"

    return "fit with --effort thorough, and with examples of what gets past as --adversarial"
