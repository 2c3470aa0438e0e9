"""The evaluation's checks on itself: ways in which a good figure can mean nothing."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import stats

from depthguard.evaluation import metrics
from depthguard.evaluation.findings import Finding
from depthguard.evaluation.schema import AdaptiveStudy, AttackFacts, AttackResult, ClassCounts, Count
from depthguard.evaluation.suites import budget_text
from depthguard.evaluation.wording import rate_text
from depthguard.numerics.norms import INF

FEW_SUCCESSES = 20
_LOW_SUCCESS_RATE = 0.1
_NULL_TOLERANCE = 0.02
_SIGNIFICANCE = 0.01
_MOST_LISTED = 6


def overlap(used: int, total: int, left_out: bool, name: str | None = None) -> Finding:
    if not used:
        return Finding("ok", "The test images are new", "None of them fitted or calibrated a guard.")

    title = "Test images overlap the guard's own"
    what = f"attacks in {name} were made from images that" if name else "test images"
    text = f"{used} of {total} {what} also fitted or calibrated a guard"
    if left_out:
        return Finding("warning", title, f"{text}, and were left out.")

    text += ". Too few others remain, so they were used, and the figures flatter it. Test on other images."

    return Finding("failure", title, text)


def labels(accuracy: float | None, n_classes: int) -> list[Finding]:
    if accuracy is None:
        text = "The model's predictions stand in, so an attack counts as a success when it changes one."
        return [Finding("warning", "The test images have no labels", text)]

    chance = 1 / n_classes
    if accuracy >= chance + 0.35 * (1 - chance):
        return []

    text = (
        f"Its accuracy on the test images is {accuracy:.1%}, where chance is {chance:.1%}. "
        "Check the labels, the weights and the normalisation."
    )

    return [Finding("failure", "The model is near chance", text)]


def pixels(rounded: bool) -> list[Finding]:
    if rounded:
        return []

    text = "This is the papers' protocol. Many such images stop fooling the model once saved as files."

    return [Finding("warning", "Attacks were judged as float pixels", text)]


def no_gradients(left_out: Sequence[str]) -> Finding:
    text = (
        f"The attacks that need them were left out: {_listed(left_out)}. That is no defence: an attacker "
        "can take gradients from a copy of the model. Test such attacks with --stand-in or --adversarial."
    )

    return Finding("warning", "The model gives no gradients", text)


def borrowed_gradients() -> Finding:
    text = (
        "Attacks were judged on the model itself. One who has the model's own gradients can make smaller "
        "ones, which were not tested."
    )

    return Finding("warning", "Gradients came from a stand-in", text)


def weak_attacks(facts: Mapping[str, AttackFacts]) -> list[Finding]:
    if not facts:
        return []

    weak = []
    few = []
    for name in sorted(facts, key=lambda name: facts[name]["success"]["count"]):
        success = facts[name]["success"]
        counted = f"{name} ({success['count']} of {success['of']})"
        if success["interval"][1] < _LOW_SUCCESS_RATE:
            weak.append(counted)
        elif success["count"] < FEW_SUCCESSES:
            few.append(counted)

    findings = []
    if weak:
        text = (
            f"These fool the model on under a tenth of the images: {_listed(weak)}. Raise the budget. "
            "An attack with no success has no score, and is in no mean."
        )
        findings.append(Finding("warning", "Some attacks are too weak", text))
    if few:
        text = f"Under {FEW_SUCCESSES} successes say little: {_listed(few)}. Attack more images."
        findings.append(Finding("warning", "Too few images were attacked", text))

    text = f"Each fooled the model on at least {FEW_SUCCESSES} images."

    return findings or [Finding("ok", "The attacks are strong enough to count", text)]


def clean_against_clean(first: np.ndarray, again: np.ndarray, guard: str) -> Finding:
    """The same clean images were scored as negatives, and again in another call as if they were attacks."""
    area = metrics.auroc(first, again)
    text = f"{len(first)} clean images, passed off as attacks, give an AUROC of {100 * area:.1f}."

    if abs(area - 0.5) > _NULL_TOLERANCE + 1 / len(first):
        text += (
            " It should be 50. Something other than the attack marks the two sides, such as randomness "
            "drawn afresh in each call or clean images that are not 8-bit, so no figure here can be trusted."
        )
        return Finding("failure", "Clean against clean is not 50", text, guard)

    movement = np.median(np.abs(again.astype(float) - first))
    if movement > 0.05 * stats.iqr(first) + 1e-6:
        text += " But their scores moved: they depend on the call, the batch, or rounding to 8 bits."
        return Finding("warning", "Scores do not repeat", text, guard)

    return Finding("ok", "Clean against clean is 50", text, guard)


def false_alarms(alarms: Count, fpr: float, calibration: int, guard: str) -> Finding:
    """Under the promise, the count is beta-binomial: the threshold comes from a sample too."""
    allowed = max(math.floor(fpr * (calibration + 1) + 1e-9), 1)
    chance = stats.betabinom.sf(alarms["count"] - 1, alarms["of"], allowed, calibration + 1 - allowed)
    text = f"{alarms['count']} of {alarms['of']} clean images were flagged ({alarms['rate']:.1%}), "

    if chance >= _SIGNIFICANCE:
        text += f"which is in keeping with a promise of {rate_text(fpr)} made from {calibration} images."
        return Finding("ok", "False alarms keep the promise", text, guard)

    text += (
        f"too many for a promise of {rate_text(fpr)} to be bad luck. The guard was calibrated on training "
        "images, or on images unlike these: run `depthguard calibrate` on images like those it will see."
    )

    return Finding("failure", "False alarms exceed the promise", text, guard)


def benign(alarms: Mapping[str, Count], fpr: float, guard: str) -> list[Finding]:
    high = [f"{name} ({item['rate']:.0%})" for name, item in alarms.items() if item["interval"][0] > 2 * fpr]
    if not high:
        return []

    text = (
        f"Flagged at over twice the promised rate: {', '.join(high)}. "
        "If your inputs go through such changes, calibrate on images that did."
    )

    return [Finding("warning", "Harmless changes raise false alarms", text, guard)]


def uneven_classes(counts: ClassCounts, names: Sequence[str] | None, fpr: float, guard: str) -> list[Finding]:
    """Classes that are flagged at over twice the promise, and too far above the others for it to be luck."""
    clean = np.array(counts["clean"])
    flagged = np.array(counts["false_alarms"])

    usual = max(fpr, flagged.sum() / clean.sum())
    chance = stats.binom.sf(flagged - 1, clean, usual)
    surprising = chance < _SIGNIFICANCE / np.count_nonzero(clean)  # Bonferroni's correction

    high = []
    for index in np.flatnonzero(surprising & (flagged > 2 * fpr * clean)).tolist():
        name = names[index] if names else f"class {index}"
        high.append(f"{name} ({flagged[index]} of {clean[index]})")
    if not high:
        return []

    text = (
        f"Flagged at over twice the promised rate: {_listed(high)}. The promise holds over all classes "
        "together. To hold it for each, fit with --per-class, on enough images of these."
    )

    return [Finding("warning", "Some classes raise more false alarms", text, guard)]


def inverted(attacks: Mapping[str, AttackResult | None], guard: str) -> list[Finding]:
    below = [name for name, item in attacks.items() if item and item["intervals"]["auroc"][1] < 0.5]
    if not below:
        return []

    text = f"AUROC is below 50, and is shown unfolded, for: {_listed(below)}."

    return [Finding("warning", "Some attacks look cleaner than clean images", text, guard)]


def adaptive_reach(study: AdaptiveStudy, guard: str) -> list[Finding]:
    result = study["norms"]["inf"]
    attacker = result["attackers"]["file"]
    if not attacker["price_is_lower_bound"]:
        return []

    text = (
        f"With the guard file, it got past on only {attacker['evaded'][-1]:.0%} of images even at L∞ "
        f"{budget_text(INF, result['budgets'][-1])}. That is more likely a weak attack than a strong guard, "
        "so do not rely on its curve or its price."
    )

    return [Finding("warning", "The adaptive attack is inconclusive", text, guard)]


def _listed(names: Sequence[str]) -> str:
    text = ", ".join(names[:_MOST_LISTED])
    more = len(names) - _MOST_LISTED

    return f"{text} and {more} more" if more > 0 else text
