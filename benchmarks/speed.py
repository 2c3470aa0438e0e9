"""Every speed and memory ratio, against baselines that are timed in the same run. Use an idle machine."""

import multiprocessing
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import depthguard as dg
from benchmarks import common

GUARDS = {
    "hamper": ("cifar10", "hamper"),
    "hamper, 100 classes": ("cifar100", "hamper"),
    "fusion": ("cifar10", "fusion"),
    "fusion:gradients=false": ("cifar10", "fusion:gradients=false"),
}
# The others get a small fit, which is not reported: a check costs about the same after either.
FULL_FITS = ("hamper", "fusion")
Work = Callable[[], Any]


def seconds(work: Work, device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def race(ours: Work, baseline: Work, device: torch.device, rounds: int = 5) -> tuple[float, float]:
    """The median times, taken in turns after a warm-up, so that both meet the same machine."""
    times = [[seconds(work, device) for work in (ours, baseline)] for _ in range(rounds + 1)][1:]
    return tuple(np.median(times, 0).tolist())


def bare(classifier: dg.Classifier, pixels: np.ndarray, *, alone: bool = False) -> Work:
    """The model with no guard, on inputs already normalised and in place, at its best batch and layout."""
    device, preprocessing = classifier.device, classifier.preprocessing
    x = (torch.from_numpy(pixels) / 255 - torch.tensor(preprocessing.mean)) / torch.tensor(preprocessing.std)

    def forward(batches: tuple[Tensor, ...]) -> None:
        with classifier.in_use(), torch.inference_mode():
            for batch in batches:
                classifier.model(batch)

    sizes = (1,) if alone else (32, 64, 128) if device.type == "cpu" else (1024, 2048)
    options = [
        partial(forward, x.permute(0, 3, 1, 2).to(device).contiguous(memory_format=layout).split(size))
        for size in sizes
        for layout in (torch.contiguous_format, torch.channels_last)
    ]
    return min(options, key=lambda work: min(seconds(work, device) for _ in range(2)))


def fit(data: str, spec: str, device: torch.device, path: Path) -> dict[str, float]:
    bench = common.load(data, str(device))
    sample = bench.test[0][: 512 if device.type == "cpu" else 4096]
    forward, guard = bare(bench.classifier, sample), dg.Guard(bench.classifier, spec)
    before = [seconds(forward, device) for _ in range(3)]
    took = seconds(lambda: guard.fit(bench.holdout, bench.reference), device)
    each = np.median(before + [seconds(forward, device) for _ in range(3)]) / len(sample)
    guard.save(path)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    passes = took / (each * (len(bench.holdout[0]) + len(bench.reference[0])))
    return {"seconds": took, "passes": passes, "memory": peak / 1e9}


def fit_apart(data: str, spec: str, kind: str, device: torch.device, path: Path) -> dict[str, float]:
    """In a process of its own, whose peak memory is the fit's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fit, data, spec, device, path).result()


def fit_small(data: str, spec: str, kind: str, device: torch.device, path: Path) -> None:
    bench = common.load(data, str(device))
    holdout, reference = tuple(v[:100] for v in bench.holdout), tuple(v[:500] for v in bench.reference)
    dg.Guard(bench.classifier, spec).fit(holdout, reference).save(path)


def check_times(data: str, device: torch.device, path: Path) -> list[float]:
    """Milliseconds for each image, with and without the guard: in bulk, then one at a time."""
    bench = common.load(data, str(device))
    guard, x = dg.Guard.load(path, bench.classifier), bench.test[0][: 512 if device.type == "cpu" else 4096]
    bulk = race(lambda: guard.check(x), bare(bench.classifier, x), device)
    singles = x[:30, None]
    alone = race(lambda: list(map(guard.check, singles)), bare(bench.classifier, x[:30], alone=True), device)
    return [1e3 * t / len(x) for t in bulk] + [1e3 * t / len(singles) for t in alone]


def depth_times(device: torch.device) -> tuple[float, float]:
    """d = 4,096, K = 10,000, 10 classes, 1,000 points. The baseline is Algorithm 2 in plain torch."""
    rng = torch.Generator().manual_seed(0)
    points, directions = (torch.randn(*s, generator=rng).to(device) for s in ((1000, 4096), (4096, 10_000)))
    cuts, left = torch.rand(2, 10, 10_000, generator=rng).to(device)
    fast = dg.HalfspaceMassDepth(10_000).fit(points, np.arange(1000) % 10)

    def dense() -> None:
        for part in points.split(250):
            projected = part @ directions
            for cut, share in zip(cuts, left, strict=True):
                torch.where(projected < cut, share, 1 - share).mean(1)

    return race(lambda: fast.depth(points), dense, device, rounds=5)


def help_imports_torch() -> bool:
    command = [sys.executable, "-X", "importtime", "-m", "depthguard", "--help"]
    return bool(
        re.search(r"\btorch\b", subprocess.run(command, capture_output=True, text=True, check=True).stderr)
    )


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--guard", action="append", choices=GUARDS, help="may be repeated (default: all)")
    options = parser.parse_args()
    device, folder, rows = torch.device(options.device), options.out / "speed", []
    for name in options.guard or GUARDS:
        data, spec = GUARDS[name]
        path = folder / f"{data}-{spec.replace(':', '-')}-{device.type}.safetensors"
        fitting = fit_apart if name in FULL_FITS else fit_small
        (made,) = common.measure(fitting, [(data, spec, device.type, device, path)], folder)
        ours, theirs, single, bare_single = check_times(data, device, path)
        rows.append(
            [
                name,
                f"{ours / theirs:.2f}× ({ours:.3g} ms)",
                f"{single / bare_single:.1f}× ({single:.1f} ms)",
                made and f"{made['passes']:.1f}× ({made['seconds']:.0f} s)",
                made and f"{made['memory']:.2f} GB",
                f"{path.stat().st_size / 1e6:.1f} MB",
            ]
        )
    common.table(["Guard", "Check, for each image", "One image alone", "Fit", "Peak memory", "File"], rows)
    fast, dense = depth_times(device)
    print(f"Fast depth: {dense / fast:.1f}× quicker than dense ({1e3 * fast:.3g} and {1e3 * dense:.3g} ms)")
    print(f"`depthguard --help` imports torch: {'yes' if help_imports_torch() else 'no'}")


if __name__ == "__main__":
    main()
