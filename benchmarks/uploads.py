"""Attacks on the file, against services that crop, stretch or letterbox photographs of clothes.

Each service gets its own guard, and `evaluate` runs `uploads` on it. A family with too few successes is then
run on further test photographs. Labels are compared with those of the service's own code, which does not use
depthguard. The report of the cropping service is left in OUT/uploads/crop.
"""

import argparse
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
from benchmarks.fusion import ALIKE, only_guard, print_attacks, print_rates
from benchmarks.speed import bare_model, race
from depthguard.api.guard import fitted
from depthguard.attacks.registry import Attack
from depthguard.cli.reporters import LogLines
from depthguard.data.arrays import to_uint8
from depthguard.data.imageset import ImageSet
from depthguard.data.loading import open_images, with_ids
from depthguard.data.splits import shuffled
from depthguard.evaluation.cache import AttackCache
from depthguard.evaluation.metrics import share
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


def holdout_and_reference(count: int, classifier: dg.Classifier) -> list[ImageSet]:
    return [photographs(part, count, classifier) for part in ("holdout", "train")]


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


def specs_by_family(results: dict[str, Any]) -> dict[str, list[str]]:
    specs: dict[str, list[str]] = {}
    for facts in results["attacks"].values():
        specs.setdefault(facts["family"], []).append(facts["spec"])

    return specs


def caught(
    guard: dg.Guard, specs: list[str], test: ImageSet, images: int, fewest: int, out: Path
) -> dict[str, Any]:
    """Of one family's attacks on the first ``images``, and on more of them until ``fewest`` succeed."""
    cache = attack_cache(guard, out)
    attacks = [Attack.parse(spec) for spec in specs]

    def flags(part: ImageSet, attack: Attack) -> list[bool]:
        attacked = cache.attack(part, attack)
        fooling = attacked.x[attacked.success]

        return guard.check(fooling).flagged.tolist() if len(fooling) else []

    flagged = [flag for attack in attacks for flag in flags(test[:images], attack)]

    # An attack that learns from its images would be the weaker for taking a few at a time.
    spare = test[images:]
    for part in spare.chunks(len(spare) if attacks[0].name == "substitute" else MORE_IMAGES):
        if len(flagged) >= fewest:
            break
        flagged += flags(part, attacks[0])

    return share(sum(flagged), len(flagged))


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
        guard.fit(*holdout_and_reference(holdout, classifier), cache=out / "cache")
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
        "families": {
            family: caught(guard, specs, test, images, successes, out)
            for family, specs in specs_by_family(results).items()
        },
    }


def left_out(
    service: str,
    without: tuple[str, ...],
    tested: dict[str, list[str]],
    holdout: int,
    clean: int,
    images: int,
    successes: int,
    device: torch.device,
    out: Path,
) -> dict[str, Any]:
    """What a guard that was fitted ``without`` some families catches of the ``tested`` ones' specs."""
    classifier = load_model(device, **SERVICES[service][0])
    data = holdout_and_reference(holdout, classifier)
    guard = dg.Guard(classifier, fpr=0.01).fit(*data, without=without, cache=out / "cache")

    test = photographs("test", clean, classifier)
    families = {
        family: caught(guard, specs, test, images, successes, out) for family, specs in tested.items()
    }

    return {"families": families, "false_alarms": share(int(guard.check(test).flagged.sum()), len(test))}


def left_out_column(
    service: str, results: dict[str, Any], sizes: tuple[int, ...], options: argparse.Namespace
) -> dict[str, Any]:
    """Each group of families has a guard of its own. The false alarms are those of them all."""
    specs = specs_by_family(results)

    cases = []
    for without in ALIKE:
        tested = {family: specs[family] for family in without if family in specs}
        cases.append((service, without, tested, *sizes, torch.device(options.device), options.out))
    runs = common.measure(left_out, cases, options.out / "uploads", options.jobs)

    alarms = [run["false_alarms"] for run in runs]
    return {
        "families": {family: count for run in runs for family, count in run["families"].items()},
        "false_alarms": share(sum(one["count"] for one in alarms), sum(one["of"] for one in alarms)),
    }


def print_caught(columns: dict[str, dict[str, Any]]) -> None:
    rows = []
    for family, words in FAMILIES.items():
        rows.append([f"`{family}`: {words}", *(_of(one["families"][family]) for one in columns.values())])

    means = [
        mean(count["rate"] for count in one["families"].values() if count["of"]) for one in columns.values()
    ]
    rows.append(["**Mean over families**", *(f"**{100 * rate:.1f}**" for rate in means)])
    rows.append(["Clean photographs flagged", *(_of(one["false_alarms"]) for one in columns.values())])

    common.table(["Caught at 1% false alarms, %", *columns], rows)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--service", action="append", choices=SERVICES, help="may be repeated (all)")
    parser.add_argument("--witness", metavar="SOURCE", help="adds a guard with it, for the first service")
    parser.add_argument("--left-out", action="store_true", help="as in `fusion`, for the first service")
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

    headlines = {name: only_guard(run)["headline"] for name, run in zip(guards, runs, strict=True)}

    columns = {}
    for (name, headline), run in zip(headlines.items(), runs, strict=True):
        columns[name] = {"families": run["families"], "false_alarms": headline["false_alarms"]}
    if options.left_out:
        columns[f"{services[0].capitalize()}, left out"] = left_out_column(
            services[0], runs[0], sizes, options
        )

    print_caught(columns)
    print_rates(only_guard(runs[0]), headlines)

    def row(name: str, cell: Callable[[dict[str, Any]], object]) -> list[object]:
        return [name, *map(cell, runs)]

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


def _of(count: dict[str, Any]) -> str:
    return f"{100 * (count['rate'] or 0):.1f} of {count['of']}"
