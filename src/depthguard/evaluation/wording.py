"""Figures as the verdict, the terminal and the report write them."""

from collections.abc import Sequence

from depthguard.evaluation.schema import AdaptiveStudy, Attacker, Count, GuardFigures, ProbingStudy, Stopped
from depthguard.evaluation.suites import budget_text
from depthguard.numerics.norms import INF

ATTACKERS = {"model": "sends PGD on the model", "method": "knows the method", "file": "has the guard file"}
TRAINED_ON = {True: "yes", False: "no", None: "unknown"}

_TELLING = 64.5 / 255  # a far larger budget in L∞ allows any image


def percent(share: float) -> str:
    """Rounding never turns nearly all into all, or a few into none."""
    if 0 < share < 0.01 or 0.99 < share < 1:
        return f"{min(max(share, 0.001), 0.999):.1%}"

    return f"{share:.0%}"


def rate_text(fpr: float | str) -> str:
    """A false-alarm rate, or its key in the results, as 0.5%."""
    return f"{100 * float(fpr):g}%"


def unresolved_text(guard: GuardFigures) -> str:
    """What the rates that are missing would need. Empty if none is."""
    needs = [f"{rate_text(fpr)} needs {count:,}" for fpr, count in guard["unresolved_rates"].items()]
    if not needs:
        return ""

    return f"The guard was calibrated on {guard['images']['calibration']:,} images; {', '.join(needs)}."


def price_text(attacker: Attacker) -> str:
    bound = "over " if attacker["price_is_lower_bound"] else ""

    return f"{bound}{attacker['price']:.1f}×"


def query_limits(study: ProbingStudy) -> str:
    return f"{study['queries']:,} queries at L∞ {budget_text(INF, study['eps'])}"


def telling_point(study: AdaptiveStudy) -> tuple[float, str] | None:
    """The file holder's evasion and L∞ budget where the curve levels off. None if the attack broke down."""
    result = study["norms"]["inf"]
    attacker = result["attackers"]["file"]
    if attacker["price_is_lower_bound"]:
        return None

    evaded = [
        share for share, eps in zip(attacker["evaded"], result["budgets"], strict=True) if eps <= _TELLING
    ]
    if not evaded:
        return None

    first = next(index for index, share in enumerate(evaded) if share >= 0.9 * max(evaded))

    return evaded[first], f"L∞ {budget_text(INF, result['budgets'][first])}"


def stopped_rows(columns: Sequence[Stopped]) -> list[tuple[str, list[Count | None]]]:
    """A table with a column for each verdict: the attacks first, and then the honest images."""
    first = columns[0]

    rows: list[tuple[str, list[Count | None]]] = []
    rows += [(name, [one["attacks"][name] for one in columns]) for name in first["attacks"]]
    if len(first["attacks"]) > 1:
        rows.append(("images that some attack gets past", [one["any_attack_passes"] for one in columns]))

    rows.append(("clean images", [one["clean"] for one in columns]))
    rows += [(f"honest: {name}", [one["honest"][name] for one in columns]) for name in first["honest"]]
    rows.append(("right answers", [one["right_answers"] for one in columns]))
    rows += [(f"right answers: {name}", [one["edits"][name] for one in columns]) for name in first["edits"]]

    return rows
