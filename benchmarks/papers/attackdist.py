"""AttackDist's tables. Attacks keep their float pixels, as in the paper. Brendel-Bethge needs foolbox."""

from typing import Any

import numpy as np

from benchmarks import common
from benchmarks.papers.plan import TITLES, Plan, Sizes, beside
from benchmarks.papers.study import open_study
from depthguard.attacks.registry import Attack
from depthguard.data.imageset import ImageSet
from depthguard.evaluation.suites import attackdist_paper

SIZES = {"cifar10": Sizes(clean=150, images=116), "mnist": Sizes(clean=200, images=104)}

ATTACKS = {"L2": ("brendel-bethge", "cw", "deepfool"), "L∞": ("pgd", "bim", "fgsm")}
MIX_METRICS = {
    "TNR at 99% TPR": "tnr_at_99_tpr",
    "TNR at 90% TPR": "tnr_at_90_tpr",
    "AUPR": "aupr",
    "accuracy": "best_accuracy",
}
FEWEST_FOR_A_GUARD = 40
PAPERS_BANDWIDTHS = {"mnist": 3.79, "cifar10": 0.26}
SHARES_OF_THE_BUDGET = (0.5, 0.25)

# Table 4: the success of each of ATTACKS, in percent.
PUBLISHED_SUCCESS = {
    ("cifar10", "L2"): (97.8, 98.1, 90.8),
    ("cifar10", "L∞"): (94.3, 96.7, 81.1),
    ("mnist", "L2"): (100.0, 100.0, 99.7),
    ("mnist", "L∞"): (98.3, 95.3, 77.3),
}
# Tables 1, 2, 5 and 6: the AUROC on each attack and on the mix, then MIX_METRICS. A baseline's row is its
# "Ave" column, and a counter-attack's row is AttackDist's. The L∞ tables repeat the L2 heads, which are read
# here as PGD, BIM and FGSM, the order of the text and of Table 4.
PUBLISHED = {
    ("cifar10", "L2"): {
        "softmax": (95, 94, 93, 94, 0, 2, 55, 75),
        "mc-dropout": (97, 96, 94, 96, 0, 1, 55, 75),
        "kd": (72, 70, 69, 70, 0, 2, 63, 75),
        "mahalanobis": (51, 51, 52, 51, 4, 16, 75, 76),
        "brendel-bethge": (99, 98, 95, 97, 54, 93, 99, 93),
        "cw": (99, 98, 96, 98, 51, 94, 99, 94),
        "deepfool": (99, 98, 96, 98, 58, 94, 99, 94),
    },
    ("cifar10", "L∞"): {
        "softmax": (57, 67, 69, 52, 1, 10, 76, 75),
        "mc-dropout": (58, 65, 68, 52, 1, 9, 76, 75),
        "kd": (54, 59, 55, 56, 0, 7, 71, 75),
        "mahalanobis": (50, 50, 51, 50, 1, 10, 75, 75),
        "pgd": (54, 62, 70, 51, 6, 16, 75, 76),
        "bim": (55, 62, 70, 51, 4, 17, 75, 76),
        "fgsm": (54, 61, 70, 52, 19, 20, 75, 73),
    },
    ("mnist", "L2"): {
        "softmax": (100, 100, 100, 100, 0, 0, 54, 75),
        "mc-dropout": (96, 96, 96, 96, 0, 0, 55, 75),
        "kd": (98, 98, 98, 98, 0, 0, 54, 75),
        "mahalanobis": (69, 70, 68, 69, 19, 43, 82, 80),
        "brendel-bethge": (100, 100, 100, 100, 100, 100, 100, 99),
        "cw": (100, 100, 100, 100, 100, 100, 100, 100),
        "deepfool": (100, 100, 100, 100, 100, 100, 100, 100),
    },
    ("mnist", "L∞"): {
        "softmax": (58, 59, 88, 57, 0, 0, 74, 75),
        "mc-dropout": (55, 56, 83, 57, 0, 2, 72, 75),
        "kd": (64, 64, 92, 73, 0, 1, 62, 75),
        "mahalanobis": (57, 57, 51, 54, 2, 18, 74, 75),
        "pgd": (82, 78, 91, 84, 1, 62, 92, 85),
        "bim": (81, 77, 91, 83, 5, 63, 92, 84),
        "fgsm": (71, 71, 90, 77, 23, 23, 90, 78),
    },
}


def papers_detectors(data: str, norm: str) -> dict[str, str]:
    """The spec of each row of a published table, with the paper's settings."""
    detectors = {name: f"attackdist:attack={name}" for name in ATTACKS[norm]}
    if "deepfool" in detectors:
        detectors["deepfool"] += ",rivals=9"

    layers = "" if data == "mnist" else ",layers=pool+linear"

    return detectors | {
        "softmax": "softmax",
        "mc-dropout": "mc-dropout:passes=300",
        "kd": "kd",
        "mahalanobis": f"mahalanobis:supervised=false{layers}",
    }


def attack_specs(data: str, norm: str, share: float = 1) -> list[str]:
    """With ``share`` of the paper's budget."""
    shape = (1, 28, 28) if data == "mnist" else (3, 32, 32)
    attacks = {spec: Attack.parse(spec) for spec in attackdist_paper(shape, 10)}

    return [
        spec.replace(f"eps={attack.eps:g}", f"eps={share * attack.eps:g}")
        for spec, attack in attacks.items()
        if attack.name in ATTACKS[norm]
    ]


def pooled(setup: common.Setup, detector: str, specs: list[str]) -> dict[str, Any]:
    """Each attack's success and metrics, and then the metrics of their successes taken together."""
    study = open_study(setup, rounded=False)

    if detector.startswith(("attackdist", "mc-dropout")):
        # These scores learn nothing, and each holdout image would cost hundreds of passes.
        few = common.first(study.bench.holdout, FEWEST_FOR_A_GUARD)
        guard = common.guard(study.classifier, detector, few, None)
    else:
        guard = study.guard(detector)

    clean = guard.check(study.negatives).score
    positives = list(map(study.positives, specs))
    scores = [guard.check(images).score if images else np.empty(0) for images in positives]

    sets = [*zip(scores, positives, strict=True), (np.concatenate(scores), ImageSet.join(positives))]
    attacked = int(study.test_set.right.sum())

    return {
        "attacked": attacked,
        "success": [100 * len(images) / attacked for images in positives],
        "metrics": [study.metrics(clean, found, images) if images else None for found, images in sets],
    }


def aurocs(run: dict[str, Any], published: tuple | None) -> list[str | None]:
    """On each attack, and on the mix. The mix's is the mean of the others, weighted by their successes."""
    *each, _ = run["metrics"]
    successes = [metrics["successes"] for metrics in each if metrics]
    ours = [*(common.auroc([metrics]) for metrics in each), common.auroc(each, successes)]

    return list(map(beside, ours, published or [None] * len(ours)))


def label(name: str) -> str:
    is_counter_attack = any(name in names for names in ATTACKS.values())

    return f"`attackdist`, by `{name}`" if is_counter_attack else f"`{name}`"


def measure(plan: Plan, data: str, norm: str) -> dict[str, Any]:
    detectors = papers_detectors(data, norm) | {"fusion": plan.sizes[data].fusion}

    return plan.each(
        pooled, data, {name: (spec, attack_specs(data, norm)) for name, spec in detectors.items()}
    )


def print_table(data: str, norm: str, runs: dict[str, Any]) -> None:
    any_run = runs["softmax"]
    success = map(beside, (f"{rate:.1f}" for rate in any_run["success"]), PUBLISHED_SUCCESS[data, norm])
    rows = [[f"Fools the model, of {any_run['attacked']}", *success, *[None] * (1 + len(MIX_METRICS))]]

    for name, run in runs.items():
        paper = PUBLISHED[data, norm].get(name)
        mix = run["metrics"][-1]
        others = [mix and f"{100 * mix[key]:.1f}" for key in MIX_METRICS.values()]
        rows.append(
            [label(name), *aurocs(run, paper), *(map(beside, others, paper[4:]) if paper else others)]
        )

    header = ["Detector", *(f"`{name}`" for name in ATTACKS[norm]), "Mix", *MIX_METRICS]
    common.table(header, rows, f"AttackDist: {TITLES[data]}, {norm}")


def print_mixes(results: dict[tuple[str, str], dict[str, Any]]) -> None:
    counter_attacks = [name for names in ATTACKS.values() for name in names]
    names = dict.fromkeys([*counter_attacks, *next(iter(results.values()))])

    rows = []
    for name in names:
        cells = [
            aurocs(runs[name], PUBLISHED[key].get(name))[-1] if name in runs else ""
            for key, runs in results.items()
        ]
        rows.append([label(name), *cells])

    header = ["Detector", *(f"{TITLES[data]}, {norm}" for data, norm in results)]
    common.table(header, rows, "AttackDist: the mixes")


def print_budget_control(plan: Plan) -> None:
    """The paper's L∞ attacks fail more often than ours, so they end nearer to the boundary."""
    shown = ("fgsm", "softmax", "kd", "mahalanobis")

    rows = []
    for data in plan.sizes:
        detectors = papers_detectors(data, "L∞")
        for share in SHARES_OF_THE_BUDGET:
            specs = attack_specs(data, "L∞", share)
            runs = plan.each(pooled, data, {name: (detectors[name], specs) for name in shown})

            success = beside(f"{np.mean(runs['kd']['success']):.1f}", np.mean(PUBLISHED_SUCCESS[data, "L∞"]))
            cells = [aurocs(run, PUBLISHED[data, "L∞"][name])[-1] for name, run in runs.items()]
            rows.append([f"{TITLES[data]}, {share:g} of the budget", success, *cells])

    common.table(["L∞ mix", "Fools the model", *map(label, shown)], rows, "Control: smaller budgets")


def print_options_control(plan: Plan) -> None:
    """The paper's bandwidth, and Mahalanobis on the logits alone."""
    rows = {"kd": ["`kd`, with the paper's bandwidth"], "mahalanobis": ["`mahalanobis`, on the logits alone"]}
    header = ["Detector"]

    for data in plan.sizes:
        detectors = {
            "kd": f"kd:bandwidth={PAPERS_BANDWIDTHS[data]}",
            "mahalanobis": "mahalanobis:supervised=false,layers=linear",
        }
        for norm in ATTACKS:
            header.append(f"{TITLES[data]}, {norm}")
            cases = {name: (spec, attack_specs(data, norm)) for name, spec in detectors.items()}
            for name, run in plan.each(pooled, data, cases).items():
                rows[name].append(aurocs(run, PUBLISHED[data, norm][name])[-1])

    common.table(header, rows.values(), "Control: the baselines' options")


def print_all(plan: Plan) -> list[str] | None:
    """Returns the paper's row of the summary, if CIFAR-10 was measured."""
    results = {(data, norm): measure(plan, data, norm) for data in plan.sizes for norm in ATTACKS}
    if not results:
        return None

    print_mixes(results)
    for (data, norm), runs in results.items():
        print_table(data, norm, runs)

    print_budget_control(plan)
    print_options_control(plan)

    if "cifar10" not in plan.sizes:
        return None

    def both_mixes(*names: str) -> str:
        keys = [("cifar10", norm) for norm in ATTACKS]
        cells = [
            aurocs(results[key][name], PUBLISHED[key].get(name))[-1]
            for key, name in zip(keys, names, strict=True)
        ]

        return "; ".join(map(str, cells))

    attacks = "The L2 mix; the L∞ mix"
    return [
        "AttackDist (a counter-attack)",
        attacks,
        both_mixes("deepfool", "pgd"),
        both_mixes("fusion", "fusion"),
    ]
