"""How often each attack of a suite fools the model, before and after changes to the file, and how it looks.

The pictures go to gallery.png, in the folder of --out. The images are fitting rows, since budgets are a
design choice.
"""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

import depthguard as dg
from benchmarks import common
from depthguard.data import corruptions
from depthguard.evaluation.suites import SUITES, plan

CHANGES = {
    "Mirrored and shifted": lambda x: x.flip(3).roll(1, 2),
    "JPEG 75": lambda x: corruptions.jpeg(x, 75),
    "Rescaled by 0.8": lambda x: corruptions.rescale(x, 0.8),
}

_SHOWN = 10
_TILE = 96
_CAPTION = 14


def try_attack(data: str, spec: str, images: int, device: torch.device) -> dict[str, Any]:
    bench = common.load(data, str(device))
    classifier = bench.classifier
    x, y = common.first(bench.holdout, images)

    def wrong(floats: Tensor) -> np.ndarray:
        labels = [classifier(part.to(device)).argmax(1) for part in floats.split(64)]
        return torch.cat(labels).cpu().numpy() != y

    right = ~wrong(_floats(x))
    dg.attack(classifier, (x[:2], y[:2]), "fgsm")  # keeps imports out of the timing

    start = time.process_time()
    attacked = dg.attack(classifier, (x, y), spec)
    seconds = time.process_time() - start

    kept = [attacked.success & wrong(change(_floats(attacked.x))) for change in CHANGES.values()]
    return {
        "shares": [float(100 * fooled[right].mean()) for fooled in [attacked.success, *kept]],
        "milliseconds": round(1000 * seconds / len(x)),
        "pictures": attacked.x[:_SHOWN].tolist(),
    }


def draw(rows: dict[str, np.ndarray], path: Path) -> None:
    """One row of enlarged pictures under each caption."""
    sheet = Image.new("RGB", (_SHOWN * _TILE, len(rows) * (_TILE + _CAPTION)), "white")

    for row, (caption, pictures) in enumerate(rows.items()):
        top = row * (_TILE + _CAPTION)
        ImageDraw.Draw(sheet).text((0, top), caption, fill="black")
        for column, pixels in enumerate(pictures):
            tile = Image.fromarray(pixels.squeeze()).resize((_TILE, _TILE), Image.Resampling.NEAREST)
            sheet.paste(tile, (column * _TILE, top + _CAPTION))

    sheet.save(path)


def _floats(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--data", choices=common.MODELS, default="cifar10")
    parser.add_argument("--suite", choices=SUITES, default="broad")
    parser.add_argument("--attack", action="append", default=[], metavar="SPEC", help="added to the suite")
    common.add_sizes(parser, images=common.Size(64, 4, "to attack"))
    options = parser.parse_args()

    bench = common.load(options.data)
    clean = bench.holdout[0][: min(options.images, _SHOWN)]
    shape = tuple(_floats(clean).shape[1:])
    planned, _ = plan(SUITES[options.suite], options.attack, shape, bench.classifier.profile(shape).n_classes)

    cases = [(options.data, item.spec, options.images, torch.device(options.device)) for item in planned]
    results = common.measure(try_attack, cases, options.out / "gallery", options.jobs)

    lines = []
    pictures = {"clean": clean}
    for item, result in zip(planned, results, strict=True):
        lines.append([f"`{item.spec}`", *map(round, result["shares"]), result["milliseconds"]])
        pictures[item.spec] = np.uint8(result["pictures"])

    common.table(["Attack", "Fools %", *CHANGES, "CPU ms an image"], lines, "Gallery")
    options.out.mkdir(parents=True, exist_ok=True)
    draw(pictures, options.out / "gallery.png")
