"""fusion's detection figures and its ablation. Name the parts to measure; a rerun resumes."""

from pathlib import Path
from statistics import mean
from typing import Any

import torch

import depthguard as dg
from benchmarks import common
from depthguard.attacks.registry import ATTACKS
from depthguard.data.opening import open_images
from depthguard.detectors.fusion.signals import GROUPS
from depthguard.evaluation.scorecard import BENIGN

CHEAP = "fusion:gradients=false"
# No transfer attack is in fusion's training mix, so the usual guard has already left that family out.
FAMILIES = sorted({method.family for method in ATTACKS.values()} - {"transfer"})
ABLATIONS = {
    "confidence alone": ["confidence"],
    **{f"confidence and {group}": ["confidence", group] for group in GROUPS[1:]},
    **{f"all but {group}": [other for other in GROUPS if other != group] for group in GROUPS[1:]},
}
EDGE = "spatial:fill=edge"

Case = tuple[str, str, str, str]  # data, detector, suites, family left out
BOTH = "hamper-paper+hard"
PARTS: dict[str, list[Case]] = {
    "cifar10": [("cifar10", spec, BOTH, "") for spec in ("fusion", CHEAP, "fusion-clean")],
    "cifar100": [("cifar100", "fusion", "quick", "")],
    "mnist": [("mnist", "fusion", "attackdist-paper", "")],
    "unseen": [("cifar10", "fusion", BOTH, family) for family in FAMILIES],
    "ablation": [
        ("cifar10", "fusion:signals=" + "+".join(groups), BOTH, "") for groups in ABLATIONS.values()
    ],
}


def run(data: str, spec: str, suites: str, without: str, images: int, device: torch.device, out: Path) -> Any:
    clean = (4 if without or "signals" in spec else 12) * images
    bench = common.load(data, str(device), 12 * images)
    size = min(common.FITTING_ROWS, 8 * images)
    holdout, reference = (
        tuple(v[:n] for v in pair) for pair, n in ((bench.holdout, size), (bench.reference, 20 * images))
    )
    guard = dg.Guard(bench.classifier, spec).fit(holdout, reference, without=[without] if without else [])
    found = {}
    for suite in suites.split("+"):
        extra = [f"{common.TRANSFER},eps=8/255"] if suite == "hard" else []
        options = {
            "max_attacked": images,
            "max_clean": clean,
            "adaptive": False,
            "cache": out / "cache",
        }
        found[suite] = summary(dg.evaluate(guard, bench.test, suite=suite, attacks=extra, **options))
        if suite == "hard" and spec == "fusion" and not without:
            found[EDGE] = summary(dg.evaluate(guard, bench.test, suite="none", attacks=EDGE, **options))
    if clean == 12 * images:  # the report changes only the attacked images, which is few for a rate
        x = open_images(bench.test, bench.classifier).load()
        rates = {name: 100 * guard.check(change(x)).flagged.mean() for name, change in BENIGN.items()}
        next(iter(found.values()))["alarms"].update(rates)
    return found


def summary(result: dict[str, Any]) -> dict[str, Any]:
    (guard,) = result["guards"].values()
    rows = [
        {"attack": name, "family": facts["family"], "fooled": facts["success"]["count"]}
        | {key: round(100 * guard["attacks"][name][key], 2) for key in ("auroc", "fpr_at_95_tpr")}
        for name, facts in result["attacks"].items()
        if guard["attacks"][name]
    ]
    alarms = {"clean": guard["false_alarms"], **guard["benign"]}
    return {"attacks": rows, "alarms": {name: 100 * share["rate"] for name, share in alarms.items()}}


def figures(rows: list[dict[str, Any]]) -> list[Any]:
    worst = min(rows, key=lambda row: row["auroc"])
    means = [mean(row[key] for row in rows) for key in ("auroc", "fpr_at_95_tpr")]
    return [len(rows), means[0], f"{worst['auroc']:.1f} ({worst['attack']})", means[1]]


def report(results: dict[Case, Any]) -> None:
    plain = {case: found for case, found in results.items() if not case[3] and "signals" not in case[1]}
    rows = [
        [data, f"`{spec}`", f"`{suite}`", *figures(part["attacks"])]
        for (data, spec, _, _), found in plain.items()
        for suite, part in found.items()
    ]
    usual = results.get(PARTS["cifar10"][0])
    if usual and all(case in results for case in PARTS["unseen"]):
        guards = {case[3]: results[case] for case in PARTS["unseen"]} | {"transfer": usual}
        for suite in BOTH.split("+"):
            unseen = [r for f, found in guards.items() for r in found[suite]["attacks"] if r["family"] == f]
            rows.append(["cifar10", "`fusion`, family left out", f"`{suite}`", *figures(unseen)])
    common.table(
        ["Data", "Detector", "Suite", "Settings", "Mean AUROC", "Worst", "Mean FPR at 95% TPR"], rows
    )
    alarms = {case[:2]: next(iter(found.values()))["alarms"] for case, found in plain.items()}
    if alarms:
        header = ["Data", "Detector", *next(iter(alarms.values()))]
        common.table(header, [[data, f"`{spec}`", *rates.values()] for (data, spec), rates in alarms.items()])
    ablated = dict(zip(ABLATIONS, map(results.get, PARTS["ablation"]), strict=True)) | {"all": usual}
    common.table(
        ["Signals", "`hamper-paper` mean", "Worst", "`hard` mean", "Worst"],
        [
            [name, *(v for suite in BOTH.split("+") for v in figures(found[suite]["attacks"])[1:3])]
            for name, found in ablated.items()
            if found
        ],
    )


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--images", type=int, default=500, help="to attack; the other sizes scale with it")
    options = parser.parse_args()
    cases = [case for part in options.parts or PARTS for case in PARTS[part]]
    shared = options.images, torch.device(options.device), options.out
    results = common.measure(run, [(*case, *shared) for case in cases], options.out / "fusion", options.jobs)
    report(dict(zip(cases, results, strict=True)))


if __name__ == "__main__":
    main()
