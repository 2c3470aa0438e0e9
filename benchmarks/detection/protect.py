"""What --protect gains on attacks out of two classes of clothes, beside the default guard, at 1%."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

import depthguard as dg
from benchmarks import common
from benchmarks.detection import clothing
from depthguard.api.guard import fitted
from depthguard.attacks.direction import worth_attacking

PROTECTED = ["longsleeve", "t-shirt"]


def fit_and_test(holdout: int, clean: int, images: int, device: torch.device, out: Path) -> dict[str, Any]:
    classifier = clothing.load_model(device)
    data = clothing.holdout_and_reference(holdout, out)
    test = clothing.photographs("test", clean, classifier)

    guards = {}
    for name, protect in {"Default": [], "Protected": PROTECTED}.items():
        guards[name] = dg.Guard(classifier, fpr=clothing.FPR, protect=protect).fit(*data, cache=out / "cache")

    protecting = guards["Protected"]
    sources = worth_attacking(test, fitted(protecting).classifier)[:images]
    tested = {spec: clothing.successes(protecting, spec, sources, out) for spec in clothing.uploads_suite()}
    tested = {spec: attacked for spec, attacked in tested.items() if len(attacked)} | {"clean": test}

    return {
        name: {spec: guard.check(images).flagged.tolist() for spec, images in tested.items()}
        for name, guard in guards.items()
    }


def main() -> None:
    parser = common.parser(__doc__)
    images = common.Size(50, 2, "test photographs of those classes, which every attack tries")
    common.add_sizes(parser, holdout=clothing.HOLDOUT, clean=clothing.CLEAN, images=images)
    options = parser.parse_args()

    case = (options.holdout, options.clean, options.images, torch.device(options.device), options.out)
    (runs,) = common.measure(fit_and_test, [case], options.out / "protect")

    def row(title: str, names: list[str]) -> list[Any]:
        flags = [[flag for name in names for flag in run.get(name, [])] for run in runs.values()]
        return [title, len(flags[0]), *(100 * float(np.mean(values)) for values in flags)]

    suite = clothing.uploads_suite()
    rows = [
        row("All the attacks of `uploads`", list(suite)),
        row("Without lasting ones and edits by hand", clothing.plain_specs()),
        row("Clean photographs", ["clean"]),
    ]
    common.table(["Flagged, %", "Files", *runs], rows, "Protect")
