"""The photographs of clothes, the services that read them, and the attacks that the commands share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image

import depthguard as dg
from benchmarks import common
from benchmarks.common.data import find
from depthguard.api.guard import fitted
from depthguard.attacks.registry import Attack
from depthguard.data.imageset import ImageSet
from depthguard.data.loading import open_adversarial, open_images, with_ids
from depthguard.data.splits import shuffled
from depthguard.evaluation.cache import AttackCache
from depthguard.evaluation.suites import SUITES

HOLDOUT = common.Size(1400, 130, "photographs that fit and calibrate, and as many for the reference")
CLEAN = common.Size(981, 24, "test photographs, which are the negatives")
IMAGES = common.Size(130, 4, "of the test photographs, which every attack tries")
WITNESS = "hf:facebook/dinov2-small"
FPR = 0.01
SIDE = 128
LASTING = "lasting"  # stands for the family of an attack that outlasts jitter


def stretched(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def letterboxed(picture: Image.Image) -> np.ndarray:
    """As detection pipelines do it: without antialiasing, on grey."""
    scale = SIDE / max(picture.size)
    small = cv2.resize(np.asarray(picture), (round(picture.width * scale), round(picture.height * scale)))

    rows = SIDE - small.shape[0]
    columns = SIDE - small.shape[1]
    borders = (rows // 2, rows - rows // 2, columns // 2, columns - columns // 2)

    return cv2.copyMakeBorder(small, *borders, cv2.BORDER_CONSTANT, value=(114, 114, 114))


# What depthguard is told of each service, and the service's own resize. The first leaves it to transformers.
SERVICES: dict[str, tuple[dict[str, Any], Callable[[Image.Image], np.ndarray] | None]] = {
    "crop": ({}, None),
    "stretch": ({"resize": "stretch", "interpolation": "bilinear"}, stretched),
    "letterbox": ({"preprocess": letterboxed}, letterboxed),
}


def load_model(device: torch.device, **options: Any) -> dg.Classifier:
    return dg.load_classifier(f"hf:{find('clothing/resnet18')}", device=device, **options)


def photographs(part: str, count: int, classifier: dg.Classifier) -> ImageSet:
    return shuffled(with_ids(open_images(find(f"clothing/{part}"), classifier)), seed=0)[:count]


def holdout_and_reference(count: int, out: Path) -> list[Path]:
    """Tables of the files, which every release reads."""
    classifier = load_model(torch.device("cpu"))
    out.mkdir(parents=True, exist_ok=True)

    tables = [out / f"{part}-{count}.csv" for part in ("holdout", "train")]
    for part, table in zip(("holdout", "train"), tables, strict=True):
        if not table.exists():
            images = photographs(part, count, classifier)
            files = [Path(images.file(row)).resolve() for row in images.rows.tolist()]
            common.write_table(table, ["file", "label"], zip(files, images.y.tolist(), strict=True))

    return tables


def attack_cache(guard: dg.Guard, out: Path) -> AttackCache:
    """The one that `evaluate` fills."""
    return AttackCache(out / "cache", fitted(guard).classifier.replace(witness=None), seed=0, rounded=True)


def successes(guard: dg.Guard, spec: str, images: ImageSet, out: Path) -> ImageSet:
    """Those whose saved file fools the guard's model."""
    cache = attack_cache(guard, out)

    return open_adversarial(cache.attack(images, Attack.parse(spec)), cache.classifier)


def uploads_suite() -> dict[str, str]:
    """The family of each spec."""
    specs = SUITES["uploads"].attacks((3, SIDE, SIDE), 10)

    return {spec: LASTING if "survive" in spec else Attack.parse(spec).method.family for spec in specs}


def plain_specs() -> list[str]:
    """Those that neither outlast jitter nor are made by hand."""
    return [spec for spec, family in uploads_suite().items() if family not in (LASTING, "edits")]


def mean_over_families(flags: dict[str, Sequence[bool]]) -> float:
    """In percent, from the verdicts on each spec's successes."""
    families: dict[str, list[bool]] = {}
    for spec, values in flags.items():
        families.setdefault(uploads_suite()[spec], []).extend(values)

    return 100 * float(np.mean([np.mean(values) for values in families.values() if values]))
