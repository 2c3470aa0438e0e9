"""Each detector's time and memory, against the bare model's in the same run. Use an idle machine."""

import multiprocessing
import re
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

import depthguard as dg
from benchmarks import common

DETECTORS = ["fusion", "fusion:doubt=0.25", "hamper"]
ROUNDS = 5
SINGLE_IMAGES = 100
ATTACKED_IMAGES = 128

Work = Callable[[], Any]


def seconds(work: Work, device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)

    return time.perf_counter() - start


def race(ours: Work, baseline: Work, device: torch.device, rounds: int = ROUNDS) -> list[float]:
    """The two median times, taken in turns after a warm-up, so that both meet the same machine."""
    times = [(seconds(ours, device), seconds(baseline, device)) for _ in range(1 + rounds)]

    return np.median(times[1:], 0).tolist()


def bare_model(classifier: dg.Classifier, pixels: np.ndarray, *, alone: bool = False) -> Work:
    """The model with no guard, on inputs already normalised and in place, at its best batch and layout."""
    device = classifier.device
    mean = torch.tensor(classifier.preprocessing.mean or 0.0)
    std = torch.tensor(classifier.preprocessing.std or 1.0)
    x = ((torch.from_numpy(pixels) / 255 - mean) / std).permute(0, 3, 1, 2).to(device)

    def forward(batches: tuple[Tensor, ...]) -> None:
        with classifier.in_use(), torch.inference_mode():
            for batch in batches:
                classifier.model(batch)

    batch_sizes = (32, 64, 128) if device.type == "cpu" else (1024, 2048)
    candidates = []
    for batch_size in (1,) if alone else batch_sizes:
        for layout in (torch.contiguous_format, torch.channels_last):
            candidates.append(partial(forward, x.contiguous(memory_format=layout).split(batch_size)))

    return min(candidates, key=lambda work: min(seconds(work, device), seconds(work, device)))


def fit_and_check(setup: common.Setup, detector: str) -> dict[str, Any]:
    bench = setup.load()
    classifier = bench.classifier
    device = classifier.device
    x = bench.test[0]
    forward = bare_model(classifier, x)

    guard = dg.Guard(classifier, detector)
    passes = [seconds(forward, device) for _ in range(3)]
    fit = seconds(lambda: guard.fit(bench.holdout, bench.reference), device)
    passes += [seconds(forward, device) for _ in range(3)]
    memory = common.peak_memory()
    fitting_images = len(bench.holdout[0]) + len(bench.reference[0])

    with TemporaryDirectory() as scratch:
        path = Path(scratch, "guard.safetensors")
        guard.save(path)
        file_size = path.stat().st_size

    some = x[:SINGLE_IMAGES]
    bulk = race(lambda: guard.check(x), forward, device)
    attacked = dg.attack(classifier, x[:ATTACKED_IMAGES], "pgd:steps=5").x
    flood = race(lambda: guard.check(attacked), bare_model(classifier, attacked), device)
    alone = race(
        lambda: list(map(guard.check, some[:, None])), bare_model(classifier, some, alone=True), device
    )

    # Each pair is the guard's seconds and the bare model's.
    return {
        "bulk": [total / len(x) for total in bulk],
        "attacked": [total / len(attacked) for total in flood],
        "alone": [total / len(some) for total in alone],
        "fit": [fit, np.median(passes) / len(x) * fitting_images],
        "memory": memory,
        "file": file_size,
    }


def costs(setup: common.Setup, detector: str, device_name: str) -> dict[str, Any]:
    """In a process of its own, whose peak memory is the fit's. A time holds only for ``device_name``."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fit_and_check, setup, detector).result()


def depth_times(count: int, device_name: str) -> list[float]:
    """d = 4,096, K = 10,000 and 10 classes. The baseline is Algorithm 2 in plain torch."""
    device = torch.device(device_name)
    rng = torch.Generator().manual_seed(0)
    points = torch.randn(count, 4096, generator=rng).to(device)
    directions = torch.randn(4096, 10_000, generator=rng).to(device)
    cuts, left_shares = torch.rand(2, 10, 10_000, generator=rng).to(device)

    def dense() -> None:
        for part in points.split(250):
            projected = part @ directions
            for cut, share in zip(cuts, left_shares, strict=True):
                torch.where(projected < cut, share, 1 - share).mean(1)

    fast = dg.HalfspaceMassDepth(10_000).fit(points, np.arange(count) % 10)

    return race(lambda: fast.depth(points), dense, device)


def help_imports_torch() -> bool:
    command = [sys.executable, "-X", "importtime", "-m", "depthguard", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr

    return bool(re.search(r"\btorch\b", imports))


def ratio_text(pair: list[float]) -> str:
    ours, baseline = pair
    duration = f"{ours:.0f} s" if ours >= 1 else f"{1e3 * ours:.3g} ms"

    return f"{ours / baseline:.2f}× ({duration})"


def main() -> None:
    parser = common.setup_parser(
        __doc__,
        holdout=common.Size(4000, 100, "clean images that fit and calibrate a guard"),
        clean=common.Size(512, 20, "test images to check; a GPU needs some thousands"),
        images=common.Size(1000, 20, "points, for the depth's own comparison"),
    )
    parser.add_argument("--detector", action="append", metavar="SPEC", help=f"(default: {DETECTORS})")
    options = parser.parse_args()

    setup = replace(common.setup(options), images=0)
    detectors = options.detector or DETECTORS
    folder = options.out / "speed"
    results = common.measure(costs, [(setup, detector, options.device) for detector in detectors], folder)

    rows = []
    for detector, cost in zip(detectors, results, strict=True):
        ratios = [ratio_text(cost[key]) for key in ("bulk", "attacked", "alone", "fit")]
        rows.append(
            [f"`{detector}`", *ratios, f"{cost['memory'] / 1e9:.2f} GB", f"{cost['file'] / 1e6:.1f} MB"]
        )
    common.table(
        ["Guard", "Check, for each image", "If attacked", "One image alone", "Fit", "Peak memory", "File"],
        rows,
        "Costs",
    )

    ((fast, dense),) = common.measure(depth_times, [(options.images, options.device)], folder)
    print(f"Fast depth: {dense / fast:.1f}× quicker than dense ({1e3 * fast:.3g} and {1e3 * dense:.3g} ms)")
    print(f"`depthguard --help` imports torch: {'yes' if help_imports_torch() else 'no'}")
