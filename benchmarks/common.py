"""What the benchmarks share: the models and their data, resumable results, and Markdown tables."""

import argparse
import json
import multiprocessing
import os
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import depthguard as dg
from depthguard.atomic import replacing

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("DEPTHGUARD_DATA", ROOT.parent / "shared" / "data"))
FITTING_ROWS = 4000  # of test.npz: these fit and calibrate a guard, and later rows test it

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_CIFAR100 = {"mean": (0.507, 0.4865, 0.4409), "std": (0.2673, 0.2564, 0.2761)}
_MODELS = {
    "cifar10": ("zoo:resnet20", DATA / "cifar10/resnet20.safetensors", _IMAGENET),
    "cifar100": ("zoo:resnet56", DATA / "cifar100/resnet56.safetensors", _CIFAR100),
    "mnist": ("zoo:lenet5", ROOT / "runs/mnist/lenet5.safetensors", {}),  # from benchmarks.train
}
# The second CIFAR-10 model, for the attacks that need one.
TRANSFER = f"transfer:model=zoo:resnet56,weights={DATA / 'cifar10/resnet56.safetensors'}"

Pair = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Bench:
    classifier: dg.Classifier
    holdout: Pair
    reference: Pair
    test: Pair


def load(name: str, device: str = "cpu", test_images: int | None = None) -> Bench:
    """``name`` is cifar10, cifar100 or mnist."""
    source, weights, normalisation = _MODELS[name]
    with np.load(DATA / name / "test.npz") as test, np.load(DATA / name / "train.npz") as train:
        x, y, reference = test["x"], test["y"], (train["x"][:10_000], train["y"][:10_000])
    return Bench(
        dg.load_classifier(source, weights, device=device, **normalisation),
        (x[:FITTING_ROWS], y[:FITTING_ROWS]),
        reference,
        (x[FITTING_ROWS:][:test_images], y[FITTING_ROWS:][:test_images]),
    )


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--device", default="cpu")
    options.add_argument("--jobs", type=int, default=1, help="processes that share the work")
    options.add_argument("--out", type=Path, default=ROOT / "runs", help="delete it to measure afresh")
    return options


def measure(function: Callable[..., Any], cases: Iterable[tuple], folder: Path, jobs: int = 1) -> list[Any]:
    """``function(*case)`` for each case, as JSON. Each result is kept in ``folder``, so a rerun resumes."""
    work = [(function, case, folder) for case in cases]
    if jobs == 1:
        return list(map(_remembered, work))
    spawn = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    with ProcessPoolExecutor(jobs, spawn, torch.set_num_threads, (1,)) as pool:
        return [future.result() for future in [pool.submit(_remembered, item) for item in work]]


def _remembered(work: tuple[Callable[..., Any], tuple, Path]) -> Any:
    function, case, folder = work
    # Folders and devices say where a case runs, not what it is.
    words = [str(part) for part in case if not isinstance(part, Path | torch.device)]
    name = re.sub(r"[^\w.=]+", "-", "_".join([function.__name__, *words]).replace(str(DATA), ""))
    path = folder / f"{name}.json"
    if not path.exists():
        result = function(*case)
        with replacing(path) as file:
            file.write(json.dumps(result).encode())
    return json.loads(path.read_text())


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print Markdown. Floats get one decimal, and None a dash."""

    def cell(value: Any) -> str:
        return "–" if value is None else f"{value:.1f}" if isinstance(value, float) else str(value)

    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(cell, row)) + " |")
    print()
