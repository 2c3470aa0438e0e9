"""The share of attacks that a guard catches, by family and by false-alarm rate, and its false alarms.

With --left-out, each family is also tried on a guard that trained neither on it nor on what resembles it.
"""

import argparse
from statistics import mean
from typing import Any

from benchmarks import common
from depthguard.attacks.registry import Attack
from depthguard.evaluation.suites import SUITES

HEADLINE = "0.01"

# Families that resemble each other leave the training together.
ALIKE = (
    ("one-step", "iterated", "minimal", "diverse", "transfer", "universal", "query"),
    ("smooth",),
    ("flow", "spatial"),
    ("colour",),
    ("patch", "sparse"),
)

Guard = dict[str, Any]  # one guard's part of results.json


def only_guard(results: dict[str, Any]) -> Guard:
    (guard,) = results["guards"].values()

    return guard


def caught_by_family(guard: Guard, rate: str) -> dict[str, float]:
    return {family: 100 * caught for family, caught in guard["rates"][rate]["families"].items()}


def left_out(setup: common.Setup, detector: str, suite: str, options: argparse.Namespace) -> dict[str, float]:
    """The share of each family that is caught at 1%, by a guard that was fitted without it."""
    bench = setup.load()
    channels_first = (bench.test[0].shape[3], *bench.test[0].shape[1:3])
    specs = SUITES[suite].attacks(channels_first, bench.classifier.profile(channels_first).n_classes)

    cases = []
    for families in ALIKE:
        attacks = [spec for spec in specs if Attack.parse(spec).method.family in families]
        if attacks:
            cases.append((setup, detector, "none", attacks, families))

    caught: dict[str, float] = {}
    for results in common.measure(common.evaluate, cases, options.out / "fusion", options.jobs):
        caught |= caught_by_family(only_guard(results), HEADLINE)

    return caught


def print_families(columns: dict[str, dict[str, float]]) -> None:
    families = next(iter(columns.values()))
    rows = [[f"`{family}`", *(column.get(family) for column in columns.values())] for family in families]
    rows.append(["Mean over families", *(mean(column.values()) for column in columns.values())])

    common.table(["Caught (%), at false alarms of", *columns], rows)


def print_rates(guard: Guard) -> None:
    rates = guard["rates"].values()
    rows = [
        ["Caught, mean over attacks", *(100 * rate["mean_caught"] for rate in rates)],
        ["Images that some attack gets past", *(common.percent(rate["any_attack_passes"]) for rate in rates)],
        ["False alarms, clean", *(common.percent(rate["false_alarms"]) for rate in rates)],
    ]
    for edit in guard["benign"]:
        rows.append([edit, *(common.percent(rate["benign"][edit]) for rate in rates)])

    common.table(["%", *(f"{100 * float(rate):g}%" for rate in guard["rates"])], rows)


def print_attacks(results: dict[str, Any]) -> None:
    guard = only_guard(results)

    rows = []
    for name, facts in results["attacks"].items():
        metrics = guard["attacks"][name]
        caught = (
            common.percent(metrics["caught"][HEADLINE]) if metrics and HEADLINE in guard["rates"] else None
        )
        rows.append([name, "{count} of {of}".format(**facts["success"]), caught, common.auroc([metrics])])
    rows.append(["Mean", None, None, common.auroc(list(guard["attacks"].values()))])

    common.table(["Attack", "Fools the model", "Caught at 1%", "AUROC"], rows)


def print_results(results: dict[str, Any], more: dict[str, dict[str, float]] | None = None) -> None:
    guard = only_guard(results)
    by_rate = {f"{100 * float(rate):g}%": caught_by_family(guard, rate) for rate in guard["rates"]}

    print_families(by_rate | (more or {}))
    print_rates(guard)
    print_attacks(results)


def main() -> None:
    parser = common.setup_parser(
        __doc__,
        holdout=common.Size(4000, 300, "clean images, of which five eighths fit a guard"),
        clean=common.Size(3000, 20, "test images, which are the negatives"),
        images=common.Size(200, 4, "of the test images, to attack"),
    )
    parser.add_argument("--detector", default="fusion", metavar="SPEC", help="or a guard's .safetensors file")
    parser.add_argument("--suite", default="broad", choices=SUITES)
    parser.add_argument("--left-out", action="store_true", help=f"fits {len(ALIKE)} more guards")
    options = parser.parse_args()

    setup = common.setup(options)
    case = (setup, options.detector, options.suite)
    (results,) = common.measure(common.evaluate, [case], options.out / "fusion")

    more = {}
    if options.left_out:
        more["1%, left out"] = left_out(setup, options.detector, options.suite, options)

    print_results(results, more)
