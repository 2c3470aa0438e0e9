"""The price of getting past both verdicts with the guard file, on photographs of clothes, in L2."""

from pathlib import Path
from typing import Any

import torch

import depthguard as dg
from benchmarks import common
from benchmarks.detection import clothing
from benchmarks.evasion.adaptive import print_evasions, print_self_checks
from depthguard.evaluation.evasion.study import study


def attack(
    witness: str, holdout: int, images: int, steps: int, device: torch.device, out: Path
) -> dict[str, Any]:
    classifier = clothing.load_model(device)
    data = clothing.holdout_and_reference(holdout, out)
    guard = dg.Guard(classifier, fpr=clothing.FPR, witness=witness).fit(*data, cache=out / "cache")
    test = clothing.photographs("test", clothing.CLEAN.default, classifier)

    options = {"count": images, "steps": steps, "norms": [2], "thorough": False, "knows_method": False}

    return dict(study(guard, test, full=True, **options))


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--witness", metavar="SOURCE", default=clothing.WITNESS)
    common.add_sizes(
        parser,
        holdout=clothing.HOLDOUT,
        images=common.Size(40, 2, "test photographs to attack"),
        steps=common.Size(40, 3, "of each attempt"),
    )
    options = parser.parse_args()

    sizes = (options.holdout, options.images, options.steps, torch.device(options.device), options.out)
    (run,) = common.measure(attack, [(options.witness, *sizes)], options.out / "price")
    results = {"fusion": run}

    print_evasions(results, "2")
    print_self_checks(results)
