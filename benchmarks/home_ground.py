"""Each paper's detector on the attack that suits it best, on CIFAR-10 with ResNet-20."""

from typing import Any

import torch

import depthguard as dg
from benchmarks import common
from benchmarks.fusion import summary

# The attack, and whether its images are rounded to 8 bits.
ATTACKS = {"hamper": ("pgd:eps=8/255,steps=10", True), "attackdist": ("deepfool", False)}


def run(detector: str, images: int, device: torch.device) -> list[Any]:
    bench, (spec, rounded) = common.load("cifar10", str(device), 4 * images), ATTACKS[detector]
    taught = None
    if detector == "hamper":
        taught = dg.attack(bench.classifier, tuple(part[: 2 * images] for part in bench.holdout), spec)
    guard = dg.Guard(bench.classifier, detector).fit(bench.holdout, bench.reference, adversarial=taught)
    options = {"suite": "none", "max_attacked": images, "rounded": rounded, "adaptive": False}
    found = summary(dg.evaluate(guard, bench.test, attacks=spec, **options))
    names = (
        f"`{detector}`" + (", attack-aware" if taught else ""),
        f"`{spec}`" + ("" if rounded else " as floats"),
    )
    return [*names, found["attacks"][0]["auroc"], found["alarms"]["clean"]]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--images", type=int, default=500, help="to attack; four times as many are negatives")
    options = parser.parse_args()
    cases = [(detector, options.images, torch.device(options.device)) for detector in ATTACKS]
    rows = common.measure(run, cases, options.out / "home-ground", options.jobs)
    common.table(["Detector", "Attack", "AUROC", "False alarms at 5%"], rows)


if __name__ == "__main__":
    main()
