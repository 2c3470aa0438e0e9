"""The minutes from a model to a decision, beside those of c83937b, on photographs of clothes and one core.

Each is the processor time of the command as a user types it, with nothing kept from before. The report of the
default `evaluate` is left in OUT/timing.
"""

import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np

import depthguard as dg
from benchmarks import common
from benchmarks.common import released
from benchmarks.common.data import find
from benchmarks.detection import clothing

FITS = {
    "The default fit": [],
    "A fit with the witness": ["--witness", clothing.WITNESS],
    "A quick fit": ["--effort", "quick"],
}


def guard_file(name: str, is_released: bool, out: Path) -> Path:
    return out / f"timing/{'released' if is_released else 'today'}-{list(FITS).index(name)}/guard.safetensors"


def time_fit(name: str, is_released: bool, holdout: int, out: Path) -> float:
    file = guard_file(name, is_released, out)
    shutil.rmtree(file.parent, ignore_errors=True)
    file.parent.mkdir(parents=True)

    data, reference = clothing.holdout_and_reference(holdout, out)
    flags = [
        "--data",
        data,
        "--reference",
        reference,
        "--fpr",
        clothing.FPR,
        "--cache",
        file.parent / "cache",
    ]
    model = ["--model", f"hf:{find('clothing/resnet18')}", *FITS[name]]

    return released.run_python("-m", "depthguard", "fit", *model, *flags, "--out", file, released=is_released)


def time_evaluate(is_released: bool, holdout: int, out: Path) -> float:
    file = guard_file("The default fit", is_released, out)
    flags = ["--data", find("clothing/test"), "--out", file.parent / "report"]
    shutil.rmtree(file.parent / "report", ignore_errors=True)

    return released.run_python("-m", "depthguard", "evaluate", file, *flags, released=is_released)


def caught(name: str, is_released: bool, holdout: int, images: int, out: Path) -> float:
    """At a threshold that flags 1% of the test photographs, so that all guards have the same false alarms."""
    guard = dg.Guard.load(guard_file(name, is_released, out))
    test = clothing.photographs("test", clothing.CLEAN.default, guard.classifier)
    threshold = np.quantile(guard.check(test).score, 1 - clothing.FPR)

    flags: dict[str, Any] = {}
    for spec in clothing.plain_specs():
        attacked = clothing.successes(guard, spec, test[:images], out)
        flags[spec] = (guard.check(attacked).score > threshold).tolist() if len(attacked) else []

    return clothing.mean_over_families(flags)


def main() -> None:
    parser = common.parser(__doc__)
    common.add_sizes(parser, holdout=clothing.HOLDOUT, images=clothing.IMAGES)
    options = parser.parse_args()

    os.environ["OMP_NUM_THREADS"] = "1"
    clothing.holdout_and_reference(options.holdout, options.out)

    def measure(function: Any, keys: list[tuple[Any, ...]], *sizes: int) -> dict[Any, float]:
        cases = [(*key, options.holdout, *sizes, options.out) for key in keys]
        results = common.measure(function, cases, options.out / "timing", options.jobs)

        return dict(zip(keys, results, strict=True))

    # A quick fit is set beside the released default.
    fits = [(name, is_released) for name in FITS for is_released in (False, True)]
    fits.remove(("A quick fit", True))

    seconds = measure(time_fit, fits)
    evaluating = measure(time_evaluate, [(True,), (False,)])
    shares = measure(caught, fits, options.images)

    def row(name: str, now: float, before: float, *caught: float | None) -> list[Any]:
        return [name, now / 60, before / 60, f"{now / before:.2f}", *caught]

    rows = []
    for name in FITS:
        old = (name, True) if (name, True) in fits else ("The default fit", True)
        rows.append(row(name, seconds[name, False], seconds[old], shares[name, False], shares[old]))
    rows.append(row("The default `evaluate`", evaluating[False,], evaluating[True,], None, None))

    header = ["", "Minutes", released.COMMIT, "Ratio", "Flagged, %", f"By {released.COMMIT}"]
    common.table(header, rows, "Minutes")
