"""The share of attacks that a guard catches, by family and by false-alarm rate, and its false alarms.

With --left-out, each family is also tried on a guard that trained neither on it nor on what resembles it.
--witness adds a guard beside the first, and the control: c83937b's guard, set to flag as many clean images as
that one disputes. Each further --detector adds a guard too.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from operator import itemgetter
from statistics import mean
from typing import Any

from benchmarks import common
from benchmarks.common import released
from depthguard.attacks.registry import Attack
from depthguard.evaluation.schema import rate_key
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
Column = tuple[list[Guard], str, str]  # with a rate and a verdict


def only_guard(results: dict[str, Any]) -> Guard:
    (guard,) = results["guards"].values()

    return guard


def caught_by_family(guard: Guard, rate: str, verdict: str = "flagged") -> dict[str, float]:
    stopped = guard["rates"][rate]["stopped"].get(verdict, {"families": {}})

    return {family: 100 * caught for family, caught in stopped["families"].items()}


def left_out(
    setup: common.Setup, detector: str, rates: list[float], options: argparse.Namespace
) -> list[Guard]:
    """A guard for each group of families, which was fitted without them and meets them alone."""
    bench = setup.load()
    channels_first = (bench.test[0].shape[3], *bench.test[0].shape[1:3])
    specs = SUITES[options.suite].attacks(channels_first, bench.classifier.profile(channels_first).n_classes)

    cases = []
    for families in ALIKE:
        attacks = [spec for spec in specs if Attack.parse(spec).method.family in families]
        if attacks:
            cases.append((replace(setup, clean=setup.images), detector, "none", attacks, families, rates))

    return list(map(only_guard, common.measure(common.evaluate, cases, options.out / "fusion", options.jobs)))


def print_families(columns: dict[str, Column], name: str) -> None:
    caught = []
    for guards, rate, verdict in columns.values():
        caught.append({k: v for guard in guards for k, v in caught_by_family(guard, rate, verdict).items()})

    rows = [[f"`{family}`", *(column.get(family) for column in caught)] for family in caught[0]]
    rows.append(["Mean over families", *(mean(column.values()) if column else None for column in caught)])

    common.table(["Caught, %", *columns], rows, name)


def print_honest(columns: dict[str, Column]) -> None:
    """What gets past, and what is lost."""
    stopped = [guards[0]["rates"][rate]["stopped"].get(verdict) for guards, rate, verdict in columns.values()]

    def row(name: str, count: Callable[[dict[str, Any]], Any]) -> list[Any]:
        return [name, *(one and count(one) and common.percent(count(one)) for one in stopped)]

    def worst_edit(one: dict[str, Any]) -> Any:
        return max(one["edits"].values(), key=lambda count: count["rate"] or 0, default=None)

    rows = [
        row("Images that some attack gets past", itemgetter("any_attack_passes")),
        row("Clean images stopped", itemgetter("clean")),
        row("Right answers stopped", itemgetter("right_answers")),
        row("The same, after the worst honest edit", worst_edit),
    ]
    common.table(["%", *columns], rows, "Honest")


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

    common.table(["Attack", "Fools the model", "Caught at 1%", "AUROC"], rows, f"{prefix}Each attack")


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
    parser.add_argument("--left-out", action="store_true", help=f"{len(ALIKE)} more fits for each guard")
    options = parser.parse_args()

    with_witness = common.setup(options)
    alone = replace(with_witness, witness=None)
    first, *others = options.detector or ["fusion"]

    trained: dict[str, Column] = {}
    unseen: dict[str, Column] = {}

    def add(setup: common.Setup, detector: str, rate: float, titles: dict[str, str]) -> Guard:
        """``titles`` are those of the columns, by verdict."""
        case = (setup, detector, options.suite, (), (), [rate])
        (results,) = common.measure(common.evaluate, [case], options.out / "fusion")
        print_attacks(results, f"{next(iter(titles.values()))}: ")

        guards = left_out(setup, detector, [rate], options) if options.left_out else []
        for verdict, title in titles.items():
            trained[title] = ([only_guard(results)], rate_key(rate), verdict)
            unseen[title] = (guards, rate_key(rate), verdict)

        return only_guard(results)

    add(alone, first, 0.01, {"flagged": "Flagged", "disputed": "Disputed"})
    for detector in others:
        add(alone, detector, 0.01, {"flagged": f"`{detector}`"})

    if options.witness:
        guard = add(
            with_witness, first, 0.01, {"flagged": "Witness: flagged", "disputed": "Witness: disputed"}
        )
        share = round(guard["rates"][HEADLINE]["stopped"]["disputed"]["clean"]["rate"], 3)

        title = f"{released.COMMIT} at that share"
        add(alone, released.COMMIT, max(share, 0.01), {"flagged": title})
        for columns in (trained, unseen):
            columns[released.COMMIT] = (columns[title][0], HEADLINE, "flagged")

    print_families(trained, "Trained on")
    if options.left_out:
        print_families(unseen, "Left out")
    print_honest(trained)
