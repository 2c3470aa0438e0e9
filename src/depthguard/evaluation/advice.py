"""What to do with a guard: the rate to choose, what that costs and catches, and where it is weakest."""

from collections.abc import Sequence

from depthguard.evaluation.checks import FEW_SUCCESSES
from depthguard.evaluation.metrics import rate_of
from depthguard.evaluation.rates import HEADLINE_RATE
from depthguard.evaluation.schema import Advice, AtRate, GuardFigures, rate_key
from depthguard.evaluation.wording import percent, rate_text

# A lower rate is worth choosing if it costs no family more than this share of its attacks.
_SMALL_LOSS = 0.02
# A family that is caught less often than this is worth training on.
_WELL_CAUGHT = 0.9


def advice(guard: GuardFigures, failed: Sequence[str]) -> Advice:
    """The first sentence is the action."""
    chosen = _chosen_rate(guard)
    fpr = None if chosen is None else chosen["fpr"]

    lines = []
    if failed:
        lines.append(f"Mend the failed self-check before you choose a rate: {'; '.join(failed)}.")

    if fpr is None:
        lines.append("Do not rely on it: it caught none of these attacks, at any rate that was measured.")
    elif fpr == guard["fpr"]:
        lines.append(f"Run it at {rate_text(fpr)} false alarms, as it is set now.")
    else:
        lines.append(f"Run it at {rate_text(fpr)} false alarms: give --fpr {fpr:g} to serve or scan.")

    needed = guard["unresolved_rates"].get(rate_key(HEADLINE_RATE))
    if needed:
        lines.append(f"For {rate_text(HEADLINE_RATE)}, calibrate it on at least {needed} clean images.")

    lines.append(_cost_and_catch(chosen or guard["headline"]))
    lines += _weakest_family(guard, chosen or guard["headline"])

    return Advice(fpr=fpr, text=lines)


def _chosen_rate(guard: GuardFigures) -> AtRate | None:
    """The headline's rate, or the lowest one that catches about as much of every family.

    A rate that catches nothing is never chosen. If the headline's is one, it is the lowest that catches some.
    """
    headline = guard["headline"]
    useful = [at_rate for at_rate in guard["rates"].values() if at_rate["mean_caught"] != 0]
    if headline["mean_caught"] == 0:
        return min(useful, key=lambda at_rate: at_rate["fpr"], default=None)

    successes = [family["successes"] for family in guard["families"].values()]
    if min(successes, default=0) < FEW_SUCCESSES:
        return headline

    def loss(at_rate: AtRate) -> float:
        return max(caught - at_rate["families"][name] for name, caught in headline["families"].items())

    as_good = [at_rate for at_rate in useful if loss(at_rate) <= _SMALL_LOSS]

    return min(as_good, key=lambda at_rate: at_rate["fpr"])


def _cost_and_catch(at_rate: AtRate) -> str:
    alarms = at_rate["false_alarms"]
    cost = (
        f"At {rate_text(at_rate['fpr'])} it flagged {alarms['count']:,} of {alarms['of']:,} clean images "
        f"({rate_of(alarms):.1%})"
    )
    if at_rate["mean_caught"] is None:
        return f"{cost}. What it catches was not measured."

    return f"{cost}, and caught {percent(at_rate['mean_caught'])} of attacks."


def _weakest_family(guard: GuardFigures, at_rate: AtRate) -> list[str]:
    name = at_rate["worst_family"]
    if name is None:
        return []

    caught = at_rate["families"][name]
    trained_on = guard["families"][name]["trained_on"]
    training = {True: ", although it trained on it", False: ", which it never trained on", None: ""}
    lines = [f"Its weakest family is {name}{training[trained_on]}: it caught {percent(caught)}."]

    if caught < _WELL_CAUGHT:
        lines.append(
            "If you expect such attacks, do not rely on this guard alone. A detector that learns from "
            "attacks can be fitted on more of them, with fit --adversarial."
        )

    return lines
