"""The share of attacks that a guard catches, by family and by false-alarm rate, and its false alarms.

With --left-out, each family is also tried on a guard that trained neither on it nor on what resembles it.
--witness adds a guard beside the first, and so does each further --detector.
"""

import argparse
from dataclasses import replace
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
AtRate = dict[str, Any]  # its figures at one false-alarm rate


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


def print_rates(guard: Guard, columns: dict[str, AtRate]) -> None:
    """What gets past, and the false alarms. ``guard`` says which honest edits it trained on."""
    rates = columns.values()
    rows = [
        ["Images that some attack gets past", *(common.percent(rate["any_attack_passes"]) for rate in rates)],
        ["Flagged: clean", *(common.percent(rate["false_alarms"]) for rate in rates)],
    ]
    for edit, count in guard["benign"].items():
        name = f"Flagged: {edit}" if count["trained_on"] else f"Flagged: {edit} (not trained on)"
        rows.append([name, *(common.percent(rate["benign"][edit]) for rate in rates)])

    common.table(["%", *columns], rows)


def print_attacks(results: dict[str, Any], prefix: str) -> None:
    guard = only_guard(results)

    rows = []
    for name, facts in results["attacks"].items():
        metrics = guard["attacks"][name]
        caught = (
            common.percent(metrics["caught"][HEADLINE]) if metrics and HEADLINE in guard["rates"] else None
        )
        rows.append([name, "{count} of {of}".format(**facts["success"]), caught, common.auroc([metrics])])
    rows.append(["Mean", None, None, common.auroc(list(guard["attacks"].values()))])

    common.table(["Attack", "Fools the model", f"{prefix}caught at 1%", "AUROC"], rows)


def main() -> None:
    parser = common.setup_parser(
        __doc__,
        holdout=common.Size(4000, 300, "clean images, of which five eighths fit a guard"),
        clean=common.Size(3000, 20, "test images, which are the negatives"),
        images=common.Size(200, 4, "of the test images, to attack"),
    )
    parser.add_argument(
        "--detector", action="append", metavar="SPEC", help="or a stored guard; may be repeated (fusion)"
    )
    parser.add_argument("--suite", default="broad", choices=SUITES)
    parser.add_argument(
        "--left-out",
        nargs="?",
        type=int,
        const=1,
        default=0,
        metavar="GUARDS",
        help=f"for the first guard, or the first so many; each takes {len(ALIKE)} more fits",
    )
    options = parser.parse_args()

    with_witness = common.setup(options)
    alone = replace(with_witness, witness=None)
    first, *others = options.detector or ["fusion"]

    guards = {"": (alone, first)}
    if options.witness:
        guards["With the witness: "] = (with_witness, first)
    guards |= {f"`{detector}`: ": (alone, detector) for detector in others}

    cases = [(*guard, options.suite) for guard in guards.values()]
    runs = common.measure(common.evaluate, cases, options.out / "fusion", options.jobs)

    rates = {}
    caught = {}
    for (prefix, (setup, detector)), results in zip(guards.items(), runs, strict=True):
        figures = only_guard(results)
        for rate in [HEADLINE] if prefix else figures["rates"]:
            column = f"{prefix}{100 * float(rate):g}%"
            rates[column] = figures["rates"][rate]
            caught[column] = caught_by_family(figures, rate)

        if prefix in list(guards)[: options.left_out]:
            caught[f"{prefix}1%, left out"] = left_out(setup, detector, options.suite, options)

    print_families(caught)
    print_rates(only_guard(runs[0]), rates)
    for prefix, results in zip(guards, runs, strict=True):
        print_attacks(results, prefix)
