"""Attacks on the file, against services that crop, stretch or letterbox photographs of clothes.

Each service gets its own guard, and `evaluate` runs `uploads` on it. A family with too few successes is then
run on further test photographs. Labels are compared with those of the service's own code, which does not use
depthguard. The report of the cropping service is left in OUT/uploads/crop.
"""

import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor

import depthguard as dg
from benchmarks import common
from benchmarks.common.data import find
from benchmarks.fusion import HEADLINE, only_guard, print_attacks, print_rates
from benchmarks.speed import bare_model, race
from depthguard.attacks.registry import Attack
from depthguard.cli.reporters import LogLines
from depthguard.data.arrays import to_uint8
from depthguard.data.imageset import ImageSet
from depthguard.data.loading import open_images, with_ids
from depthguard.data.splits import shuffled
from depthguard.evaluation.cache import AttackCache
from depthguard.evaluation.metrics import share
from depthguard.guard.guard import fitted
from depthguard.progress import reporting_to

HOLDOUT = common.Size(1400, 130, "photographs that fit and calibrate, and as many for the reference")
SIDE = 128
MORE_IMAGES = 24  # at a time
TIMED_IMAGES = 192
TIMED_ATTACKS = 32

FAMILIES = {
    "iterated": "noise",
    "smooth": "low frequencies",
    "flow": "sub-pixel shifts",
    "colour": "tone curves",
    "patch": "a sticker",
    "minimal": "targeted CW",
    "transfer": "from another network",
}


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


class Log(LogLines):
    """A fit's progress, as the command line writes it to a file. Notes the minutes that it announces."""

    announced: str | None = None

    def say(self, text: str) -> None:
        super().say(text)
        if found := re.match(r"The fit will take about (\d+) minutes", text):
            self.announced = found[1]


def load_model(device: torch.device, **options: Any) -> dg.Classifier:
    return dg.load_classifier(f"hf:{find('clothing/resnet18')}", device=device, **options)


def photographs(part: str, count: int, classifier: dg.Classifier) -> ImageSet:
    return shuffled(with_ids(open_images(find(f"clothing/{part}"), classifier)), seed=0)[:count]


def attack_cache(guard: dg.Guard, out: Path) -> AttackCache:
    """The one that `evaluate` fills."""
    return AttackCache(out / "cache", fitted(guard).classifier.with_witness(None), seed=0, rounded=True)


def own_labels(service: str, classifier: dg.Classifier, files: list[Path]) -> np.ndarray:
    processor = AutoImageProcessor.from_pretrained(find("clothing/resnet18"))
    _, resize = SERVICES[service]

    labels = []
    for file in files:
        picture = Image.open(file).convert("RGB")
        inputs = processor(resize(picture) if resize else picture, do_resize=not resize, return_tensors="pt")
        with torch.no_grad():
            labels.append(int(classifier.model(inputs["pixel_values"].to(classifier.device)).logits.argmax()))

    return np.array(labels)


def caught_by_family(
    guard: dg.Guard, results: dict[str, Any], spare: ImageSet, fewest: int, cache: AttackCache
) -> dict[str, Any]:
    """Counts of caught attacks, with more on the ``spare`` images where a family has too few."""
    figures = only_guard(results)
    families: dict[str, list[str]] = {}
    for name, facts in results["attacks"].items():
        families.setdefault(facts["family"], []).append(name)

    counts = {}
    for family, names in families.items():
        found = [figures["attacks"][name]["caught"][HEADLINE] for name in names if figures["attacks"][name]]
        caught = sum(count["count"] for count in found)
        successes = sum(count["of"] for count in found)

        facts = results["attacks"][names[0]]
        # An attack that learns from its images would be the weaker for taking a few at a time.
        for images in spare.chunks(len(spare) if facts["method"] == "substitute" else MORE_IMAGES):
            if successes >= fewest:
                break

            attacked = cache.attack(images, Attack.parse(facts["spec"]))
            fooling = attacked.x[attacked.success]
            caught += int(guard.check(fooling).flagged.sum()) if len(fooling) else 0
            successes += len(fooling)

        counts[family] = share(caught, successes)

    return counts


def check_costs(
    guard: dg.Guard, test: ImageSet, cache: AttackCache, results: dict[str, Any]
) -> dict[str, float]:
    """From the model's own pixels, since any service decodes and resizes its files."""
    spec = next(iter(results["attacks"].values()))["spec"]
    attacked = cache.attack(test[: results["images"]["attacked"]], Attack.parse(spec))
    batches = {
        "clean": to_uint8(test[:TIMED_IMAGES].load()),
        "attacked": attacked.x[attacked.success][:TIMED_ATTACKS],
    }

    costs = {}
    for name, x in batches.items():
        ours, bare = race(
            partial(guard.check, x), bare_model(guard.classifier, x), guard.classifier.device, rounds=2
        )
        costs[name] = ours / bare

    return costs


def fit_and_test(
    service: str,
    witness: str | None,
    holdout: int,
    clean: int,
    images: int,
    successes: int,
    no_report: bool,
    device: torch.device,
    out: Path,
) -> dict[str, Any]:
    classifier = load_model(device, **SERVICES[service][0])

    start = time.monotonic()
    log = Log()
    with reporting_to(log):
        guard = dg.Guard(classifier, fpr=0.01, witness=witness)
        guard.fit(
            *(photographs(part, holdout, classifier) for part in ("holdout", "train")), cache=out / "cache"
        )
    seconds = time.monotonic() - start
    name = f"{service}-witness" if witness else service
    guard.save(out / f"uploads/{name}.safetensors")

    test = photographs("test", clean, classifier)
    is_reported = service == "crop" and not no_report
    results = dg.evaluate(
        guard,
        test,
        max_attacked=images,
        adaptive=is_reported,
        out=out / f"uploads/{name}" if is_reported else None,
        cache=out / "cache",
    )

    files = [test.file(row) for row in test.rows.tolist()]
    labels = guard.check([file.read_bytes() for file in files]).label

    return results | {
        "fit_seconds": seconds,
        "passes": check_costs(guard, test, attack_cache(guard, out), results),
        "announced": log.announced,
        "other_labels": int((labels != own_labels(service, classifier, files)).sum()),
        "families": caught_by_family(guard, results, test[images:], successes, attack_cache(guard, out)),
    }


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--service", action="append", choices=SERVICES, help="may be repeated (all)")
    parser.add_argument("--witness", metavar="SOURCE", help="adds a guard with it, for the first service")
    parser.add_argument("--no-report", action="store_true", help="nor its attackers who know the guard")
    common.add_sizes(
        parser,
        holdout=HOLDOUT,
        clean=common.Size(981, 24, "test photographs, which are the negatives"),
        images=common.Size(120, 4, "of the test photographs, which every attack tries"),
        successes=common.Size(100, 1, "at least, in each family, if the test photographs allow"),
    )
    options = parser.parse_args()

    services = options.service or list(SERVICES)
    sizes = (options.holdout, options.clean, options.images, options.successes)

    guards = {service.capitalize(): (service, None, *sizes, options.no_report) for service in services}
    if options.witness:
        guards[f"{services[0].capitalize()}, with the witness"] = (services[0], options.witness, *sizes, True)

    cases = [(*guard, torch.device(options.device), options.out) for guard in guards.values()]
    runs = common.measure(fit_and_test, cases, options.out / "uploads", options.jobs)

    def row(name: str, cell: Callable[[dict[str, Any]], object]) -> list[object]:
        return [name, *map(cell, runs)]

    def rates(run: dict[str, Any]) -> list[float]:
        return [100 * count["rate"] for count in run["families"].values() if count["of"]]

    rows = [row(f"`{name}`: {FAMILIES[name]}", partial(_caught, name)) for name in runs[0]["families"]]
    rows.append(row("**Mean over families**", lambda run: f"**{mean(rates(run)):.1f}**"))
    rows.append(
        row("Clean photographs flagged", lambda run: _of(only_guard(run)["headline"]["false_alarms"]))
    )
    common.table(["Caught at 1% false alarms, %", *guards], rows)

    headlines = {name: only_guard(run)["headline"] for name, run in zip(guards, runs, strict=True)}
    print_rates(only_guard(runs[0]), headlines)

    rows = [
        row("The model's accuracy", lambda run: 100 * run["model"]["accuracy"]),
        row("Labels unlike the service's", lambda run: str(run["other_labels"])),
        row("Fit, minutes", lambda run: run["fit_seconds"] / 60),
        row("As it announced", lambda run: run["announced"]),
        row("A check in forward passes: clean", lambda run: run["passes"]["clean"]),
        row("The same, attacked", lambda run: run["passes"]["attacked"]),
    ]
    common.table(["", *guards], rows)

    for name, run in zip(guards, runs, strict=True):
        print_attacks(run, f"{name}: ")


def _caught(family: str, run: dict[str, Any]) -> str:
    return _of(run["families"][family])


def _of(count: dict[str, Any]) -> str:
    return f"{100 * (count['rate'] or 0):.1f} of {count['of']}"
