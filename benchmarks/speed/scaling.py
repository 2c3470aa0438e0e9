"""How the time and memory of `depthguard scan` grow with ten times as many photographs (Linux only).

The targets are at most 11 times the time and 1.2 times the memory. Each scan is a whole command in a fresh
process. Options that are not listed here, such as --weights, go to the model.
"""

import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import common
from depthguard import DepthguardError

ARRAY_SIDE = 224  # pixels, of the images in an .npz input

# A child's ru_maxrss starts at its parent's, which would hide growth. VmHWM starts afresh.
MEASURED_COMMAND = """
import atexit, pathlib
from depthguard.cli.main import main
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]))
main()
"""


def run(*arguments: object) -> dict[str, float]:
    command = [sys.executable, "-c", MEASURED_COMMAND, *map(str, arguments)]

    start = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    seconds = time.perf_counter() - start
    if done.returncode:
        raise DepthguardError(f"`depthguard {arguments[0]}` failed, for the cause above")

    return {"seconds": seconds, "megabytes": int(done.stdout.split()[-1]) * 1024 / 1e6}


def write_input(kind: str, photos: list[Path], count: int, scratch: Path) -> Path:
    """``count`` images, repeating the photographs as needed."""
    if kind == "folder":
        folder = scratch / "images"
        folder.mkdir()
        for index, photo in enumerate(islice(cycle(photos), count)):
            (folder / f"{index:08}{photo.suffix}").symlink_to(photo)

        return folder

    x = np.stack(
        [Image.open(photo).convert("RGB").resize((ARRAY_SIDE, ARRAY_SIDE)) for photo in photos[:count]]
    )
    np.savez_compressed(scratch / "images.npz", x=x[np.arange(count) % len(x)])

    return scratch / "images.npz"


def scans(model: list[str], detector: str, holdout: int, inputs: list[tuple[str, int]]) -> list[Any]:
    """The cost of scanning each kind and number of images."""
    photos = [path for path, _ in common.photos()]
    unseen = photos[holdout:] or photos

    with TemporaryDirectory() as folder:
        # Without labels, so that any model can be measured on the photographs.
        table = common.write_table(
            Path(folder, "holdout.csv"), ["file"], [[path] for path in photos[:holdout]]
        )
        guard = Path(folder, "guard.safetensors")
        run("fit", *model, "--data", table, "--detector", detector, "--out", guard)

        def scan(kind: str, count: int) -> dict[str, float]:
            with TemporaryDirectory() as scratch:
                images = write_input(kind, unseen, count, Path(scratch))

                return run("scan", guard, images, *model, "--out", Path(scratch, "verdicts.csv"))

        scan("folder", 2)  # warms the disk's and the compiler's caches

        return [scan(kind, count) for kind, count in inputs]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--model", default="timm:resnet18.a1_in1k")
    parser.add_argument("--detector", default="fusion", metavar="SPEC")
    parser.add_argument("--inputs", nargs="+", choices=["folder", "npz"], default=["folder", "npz"])
    common.add_sizes(
        parser,
        holdout=common.Size(600, 40, "photographs that fit the guard; the rest are scanned"),
        images=common.Size(50, 2, "in the smaller scan"),
    )
    options, model_options = parser.parse_known_args()

    inputs = [("folder", 1)]
    for kind in options.inputs:
        inputs += [(kind, options.images), (kind, 10 * options.images)]

    model = ["--model", options.model, "--device", options.device, *model_options]
    case = (model, options.detector, options.holdout, inputs)
    ((start_up, *costs),) = common.measure(scans, [case], options.out / "scaling")

    rows = [["start-up", 1, start_up["seconds"], round(start_up["megabytes"]), None, None]]
    for kind, few, many in zip(options.inputs, costs[::2], costs[1::2], strict=True):
        ratios = [f"{many[key] / few[key]:.2f}×" for key in ("seconds", "megabytes")]
        rows.append([kind, options.images, few["seconds"], round(few["megabytes"]), None, None])
        rows.append([kind, 10 * options.images, many["seconds"], round(many["megabytes"]), *ratios])

    common.table(
        ["Input", "Images", "Seconds", "Peak MB", "Time (≤ 11×)", "Memory (≤ 1.2×)"], rows, "Scaling"
    )
