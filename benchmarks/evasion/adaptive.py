"""The price of evasion: what attackers who know the guard achieve.

This is the study of `depthguard evaluate --suite adaptive`. It is called directly, since `evaluate` has no
options for its steps, norms and effort.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

import depthguard as dg
from benchmarks import common
from depthguard.data.loading import open_images
from depthguard.evaluation.evasion.study import study

NORMS = {"inf": "L∞", "2": "L2"}
TARGET_ROWS = 2000  # of the test rows; the attacker's own images come after them


@dataclass(frozen=True)
class Effort:
    steps: int
    norms: list[str]
    thorough: bool  # every rule, and not `penalty` alone
    full: bool  # with the attacker who fits a guard of their own, and the self-checks


@dataclass(frozen=True)
class Images:
    """Three disjoint parts."""

    holdout: common.Pair
    targets: common.Pair
    attackers: common.Pair  # for a guard of their own


def divide(bench: common.Bench, holdout: int, dev: bool) -> Images:
    if dev:
        owners = common.first(bench.holdout, 2000)
        targets = common.rows(bench.holdout, slice(2000, 2500))
        attackers = common.rows(bench.holdout, slice(2500, None))
    else:
        owners = bench.holdout
        targets = common.first(bench.test, TARGET_ROWS)
        attackers = common.rows(bench.test, slice(TARGET_ROWS, None))

    return Images(common.first(owners, holdout), targets, common.first(attackers, holdout))


def make_guard(
    setup: common.Setup, bench: common.Bench, images: Images, detector: str, fpr: float
) -> dg.Guard:
    reference = common.first(bench.reference, setup.reference)

    return common.guard(
        bench.classifier, detector, images.holdout, reference, fpr, bench.witness, cache=setup.cache
    )


def adaptive_examples(guard: dg.Guard, holdout: common.Pair, steps: int) -> list[Any]:
    """Evasions of the guard, from a quarter of the holdout for each of two budgets."""
    quarter = len(holdout[0]) // 4
    examples = []

    for index, eps in enumerate((0.25, 0.5)):
        images = common.rows(holdout, slice(index * quarter, (index + 1) * quarter))
        spec = f"adaptive:method=penalty,norm=2,steps={max(steps // 3, 1)},eps={eps}"
        examples.append(dg.attack_guard(guard, images, spec))

    return examples


def attack(
    setup: common.Setup, detector: str, fpr: float, effort: Effort, dev: bool, retrain: bool, static: bool
) -> dict[str, Any]:
    bench = setup.load_all()
    images = divide(bench, setup.holdout, dev)
    reference = common.first(bench.reference, setup.reference)

    guard = make_guard(setup, bench, images, detector, fpr)
    if retrain:
        guard.fit(
            images.holdout, reference, adversarial=adaptive_examples(guard, images.holdout, effort.steps)
        )

    copy = (
        dg.Guard(bench.classifier, guard.detector, fpr, seed=1, witness=bench.witness).fit(images.attackers)
        if effort.full
        else None
    )
    result = study(
        guard,
        open_images(images.targets, bench.classifier),
        full=effort.full,
        count=setup.images,
        steps=effort.steps,
        norms=[float(norm) for norm in effort.norms],
        thorough=effort.thorough,
        own=copy,
    )

    quick = dg.evaluate(guard, images.targets, **setup.evaluation_options()) if static else None

    return {**result, "quick": quick}


def price_text(attacker: dict[str, Any]) -> str:
    bound = "≥ " if attacker["price_is_lower_bound"] else ""

    return f"{bound}{attacker['price']:.2f}×"


def budget_text(eps: float, norm: str) -> str:
    return f"{eps * 255:.3g}/255" if norm == "inf" else f"{eps:.3g}"


def print_evasions(results: dict[str, Any], norm: str) -> None:
    first_result = next(iter(results.values()))
    bare = first_result["norms"][norm]
    rows = [["none", "any", *(100 * np.array(bare["fooled"])), "1.00×"]]

    for detector, result in results.items():
        in_norm = result["norms"][norm]
        for knowledge, attacker in in_norm["attackers"].items():
            evaded = dict(zip(in_norm["budgets"], 100 * np.array(attacker["evaded"]), strict=True))
            rows.append([f"`{detector}`", knowledge, *map(evaded.get, bare["budgets"]), price_text(attacker)])

    median = budget_text(bare["bare_median"], norm)
    budgets = [budget_text(eps, norm) for eps in bare["budgets"]]
    print(f"Evaded (%) of {first_result['images']} images in {NORMS[norm]}; bare median {median}:\n")
    common.table(["Detector", "Attacker has", *budgets, "Price"], rows, f"Evaded in {NORMS[norm]}")


def print_self_checks(results: dict[str, Any]) -> None:
    total = 0
    doubts = []

    for detector, result in results.items():
        for finding in result["findings"]:
            total += 1
            if finding["level"] != "ok":
                doubts.append([f"`{detector}`", finding["level"], finding["title"], finding["text"]])

    print(f"{total - len(doubts)} of {total} self-checks pass.\n")
    if doubts:
        common.table(["Detector", "Level", "Check", "Finding"], doubts, "Doubts")


def print_static(results: dict[str, Any]) -> None:
    rows = []

    for detector, result in results.items():
        (guard,) = result["quick"]["guards"].values()
        metrics = guard["attacks"]
        rows.append([f"`{detector}`", common.auroc(list(metrics.values()))])

    common.table(["Detector", "Mean AUROC on `quick`, %"], rows, "Static")


def main() -> None:
    parser = common.setup_parser(
        __doc__,
        reference=common.Size(4000, 200, "training images that describe the classes"),
        images=common.Size(200, 4, "test images to attack"),
        steps=common.Size(40, 5, "of each attempt"),
    )
    parser.add_argument(
        "--detector", action="append", metavar="SPEC", help="or a stored guard (default: fusion)"
    )
    parser.add_argument("--fpr", type=float, default=0.05, help="the false-alarm rate (%(default)s)")
    parser.add_argument("--norm", action="append", choices=NORMS, help="(default: both)")
    parser.add_argument("--effort", choices=["quick", "thorough"], default="quick", help="quick: one rule")
    parser.add_argument("--file-only", action="store_true", help="no `method` attacker and no self-checks")
    parser.add_argument("--dev", action="store_true", help="use only the fitting rows, to choose a design")
    parser.add_argument("--retrain", action="store_true", help="fit again, with evasions of the first guard")
    parser.add_argument("--static", action="store_true", help="also run the `quick` suite on each guard")
    options = parser.parse_args()

    setup = common.setup(options)
    detectors = options.detector or ["fusion"]
    norms = options.norm or list(NORMS)
    effort = Effort(options.steps, norms, options.effort == "thorough", not options.file_only)

    cases = [
        (setup, name, options.fpr, effort, options.dev, options.retrain, options.static) for name in detectors
    ]
    runs = common.measure(attack, cases, options.out / "adaptive", options.jobs)
    results = dict(zip(detectors, runs, strict=True))

    for norm in norms:
        print_evasions(results, norm)
    print_self_checks(results)
    if options.static:
        print_static(results)
