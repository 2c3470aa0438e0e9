"""The exported guard's time, beside the bare ONNX model's and `check`'s, and its agreement with `check`."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

import depthguard as dg
from benchmarks import common
from depthguard.api.guard import fitted
from depthguard.export.model_graphs import model_graphs
from depthguard.export.run import export_guard
from depthguard.export.runtime import Session
from depthguard.export.verdicts import output_names

DETECTORS = ["fusion", "fusion-clean:gradients=false", "hamper", "softmax"]
ATTACKS = ["fgsm:eps=8/255", "pgd:eps=2/255,steps=10"]
FPR = 0.01
ROUNDS = 7
SINGLE_IMAGES = 32
LARGE_BATCH = 256
BARE_BATCHES = (4, 16)  # the bare model gets the better, as it is slower on a large batch in one piece

Runner = Callable[[Tensor], Any]


def seconds(run: Runner, batches: tuple[Tensor, ...]) -> float:
    """Of the processor, for each image."""
    start = time.process_time()
    for batch in batches:
        run(batch)

    return (time.process_time() - start) / sum(map(len, batches))


def race(runners: dict[str, Callable[[], float]]) -> dict[str, float]:
    """The median times, taken in turns after a warm-up, so that all meet the same machine."""
    rounds = [[runner() for runner in runners.values()] for _ in range(1 + ROUNDS)]

    return dict(zip(runners, np.median(rounds[1:], 0).tolist(), strict=True))


def times(guard: dg.Guard, exported: Session, bare: Session, x: Tensor, size: int) -> dict[str, float]:
    normalised = guard.classifier.preprocessing.normalise(x)
    bare_sizes = [min(size, bare_size) for bare_size in BARE_BATCHES]
    bare_size = min(bare_sizes, key=lambda each: seconds(bare, normalised.split(each)))

    return race(
        {
            "exported": partial(seconds, exported, x.split(size)),
            "check": partial(seconds, guard.check, x.split(size)),
            "bare": partial(seconds, bare, normalised.split(bare_size)),
        }
    )


def agreement(guard: dg.Guard, exported: Session, x: Tensor) -> dict[str, Any]:
    expected = guard.check(x, fpr=FPR)
    outputs = dict(zip(output_names(fitted(guard), FPR), map(Tensor.numpy, exported(x)), strict=True))

    verdicts = outputs.keys() - {"score", "p_value"}
    is_same = np.all([outputs[name] == getattr(expected, name) for name in verdicts], 0)

    return {
        "images": len(x),
        "same": int(is_same.sum()),
        "error": float(np.abs(outputs["score"] - expected.score).max()),
    }


def as_floats(pixels: np.ndarray) -> Tensor:
    return (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255).contiguous()


def export_and_compare(setup: common.Setup, detector: str) -> dict[str, Any]:
    bench = setup.load()
    guard = common.guard(bench.classifier, detector, bench.holdout, bench.reference, FPR, cache=setup.cache)

    with TemporaryDirectory() as scratch:
        path = Path(scratch, "guarded.onnx")
        export_guard(guard, path, fpr=FPR)
        content = path.read_bytes()

    exported = Session(content)
    bare = Session(model_graphs(fitted(guard).classifier, []).plain.SerializeToString())

    clean = as_floats(bench.test[0])
    attacks = [dg.attack(bench.classifier, common.first(bench.test, setup.images), spec) for spec in ATTACKS]
    attacked = as_floats(np.concatenate([made.x[made.success] for made in attacks]))

    return {
        "detector": guard.detector,
        "alone": times(guard, exported, bare, clean[:SINGLE_IMAGES], 1),
        "bulk": times(guard, exported, bare, clean[:LARGE_BATCH], LARGE_BATCH),
        "clean": agreement(guard, exported, clean),
        "attacked": agreement(guard, exported, attacked),
        "file": len(content),
    }


def time_row(detector: str, batch: int, cost: dict[str, float]) -> list[str]:
    ratios = [f"{cost['exported'] / cost[other]:.2f}×" for other in ("check", "bare")]

    return [f"`{detector}`", str(batch), f"{1e3 * cost['exported']:.2g} ms", *ratios]


def agreement_row(result: dict[str, Any]) -> list[str]:
    parts = [result["clean"], result["attacked"]]
    counts = ["{same} of {images}".format(**part) for part in parts]
    error = max(part["error"] for part in parts)

    return [f"`{result['detector']}`", *counts, f"{error:.1g}", f"{result['file'] / 1e6:.1f} MB"]


def main() -> None:
    parser = common.setup_parser(
        __doc__, holdout=common.Size(1600, 300, "clean images that fit and calibrate a guard")
    )
    parser.add_argument(
        "--detector", action="append", metavar="SPEC", help=f"or a stored guard (default: {DETECTORS})"
    )
    options = parser.parse_args()
    if options.device != "cpu":
        parser.error("the comparison runs on one thread of the CPU: leave out --device")

    torch.set_num_threads(1)  # which the sessions follow
    cases = [(common.setup(options), detector) for detector in options.detector or DETECTORS]
    results = common.measure(export_and_compare, cases, options.out / "export")

    rows = []
    for result in results:
        rows.append(time_row(result["detector"], 1, result["alone"]))
        rows.append(time_row(result["detector"], min(LARGE_BATCH, result["clean"]["images"]), result["bulk"]))
    common.table(
        ["Guard", "Batch", "For each image", "Against `check`", "Against the bare ONNX model"], rows, "Time"
    )

    header = ["Guard", "Same verdict, clean", "Same verdict, attacked", "Largest error of a score", "File"]
    common.table(header, map(agreement_row, results), "Agreement")
