"""Running cases, and keeping each result so that a killed run resumes."""

import hashlib
import json
import multiprocessing
import os
import re
import resource
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import depthguard as dg
from benchmarks.common import data
from depthguard.atomic import replacing
from depthguard.cache import source_digest


def measure(function: Callable[..., Any], cases: Iterable[tuple], folder: Path, jobs: int = 1) -> list[Any]:
    """``function(*case)`` for each case, as JSON values.

    A result in ``folder`` is reused only if the case, the code and the data folder's files are unchanged.
    """
    if jobs == 1:
        return [_measure_once(function, case, folder) for case in cases]

    spawn = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    with ProcessPoolExecutor(jobs, spawn, torch.set_num_threads, (1,)) as pool:
        futures = [pool.submit(_measure_once, function, case, folder) for case in cases]

        return [future.result() for future in futures]


def peak_memory() -> int:
    """Of this process so far, in bytes."""
    unit = 1 if sys.platform == "darwin" else 1024

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _measure_once(function: Callable[..., Any], case: tuple, folder: Path) -> Any:
    # Folders and devices say where a case runs, not what it is.
    words = [str(part) for part in case if not isinstance(part, Path | torch.device)]
    label = " ".join([function.__name__, *words])

    inputs = (label, _code_digest(), _data_stamps())
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    readable = re.sub(r"[^A-Za-z0-9.=]+", "-", label)[:120]
    path = folder / f"{readable}-{digest}.json"

    if not path.exists():
        start = _cpu_seconds()
        result = function(*case)
        with replacing(path) as file:
            file.write(json.dumps(result).encode())
        print(f"{_cpu_seconds() - start:.0f} CPU s: {label[:200]}", file=sys.stderr, flush=True)

    return json.loads(path.read_bytes())


def _cpu_seconds() -> float:
    """Of this process and its finished children."""
    times = os.times()

    return times.user + times.system + times.children_user + times.children_system


def _code_digest() -> str:
    return source_digest(Path(dg.__file__).parent, Path(__file__).parents[1])


def _data_stamps() -> list[tuple[str, int, int]]:
    """The name, size and time of each file of images, labels or weights."""
    files = [*data.DATA.glob("*/*.*"), *data.DATA.glob("*/*/*.safetensors")]
    for name in data.MODELS:
        files += (data.TRAINED / name).rglob("*.safetensors")

    return sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files)
