"""Attacks on the file, against services that crop or letterbox photographs of clothes.

Each guard meets the `uploads` suite, each kind of edit by hand, and the honest edits. A family is "left out"
of a guard that trained neither on it nor on what resembles it. The control is the guard of c83937b, at 1% and
at the share of clean photographs that the guard with the witness disputes.
"""

import argparse
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor

import depthguard as dg
from benchmarks import common
from benchmarks.common import released
from benchmarks.common.data import find
from benchmarks.detection import clothing
from benchmarks.detection.cifar import ALIKE
from benchmarks.detection.clothing import FPR, LASTING, SERVICES
from benchmarks.speed.checks import bare_model, race
from depthguard.api.guard import check_batches, fitted
from depthguard.attacks.registry import Attack
from depthguard.data.arrays import to_uint8
from depthguard.data.hand_edits import EDITS
from depthguard.data.imageset import ImageSet
from depthguard.data.uploads import file_preprocessing
from depthguard.evaluation.edits import BENIGN, PHONE, as_a_phone_stores_them

FAMILIES = {
    "iterated": "noise",
    "one-step": "one large step",
    "smooth": "low frequencies",
    "flow": "sub-pixel shifts",
    "colour": "tone curves",
    "patch": "an optimised sticker",
    "minimal": "targeted CW",
    "transfer": "from another network",
}
BY_HAND = {f"edits:kind={kind},steps=6,upload=jpeg90,file_side=384": f"edits:{kind}" for kind in EDITS}
TIMED_IMAGES = 96

Run = dict[str, Any]  # the verdicts on each set of images, and a few figures
Column = tuple[Run, str, float]  # with the p-value that decides, and its rate


@dataclass(frozen=True)
class Case:
    service: str = "crop"
    witness: str | None = None
    is_released: bool = False
    without: tuple[str, ...] = ()
    detector: str = "fusion"


@dataclass(frozen=True)
class Sizes:
    holdout: int
    clean: int
    images: int
    edited: int


def fit(case: Case, holdout: int, device: torch.device, out: Path) -> dg.Guard:
    classifier = clothing.load_model(device, **SERVICES[case.service][0])
    data = clothing.holdout_and_reference(holdout, out)
    if case.is_released:
        return released.guard(classifier, *data, FPR, case.without, out / "cache")

    guard = dg.Guard(classifier, case.detector, FPR, witness=case.witness)

    return guard.fit(*data, without=case.without, cache=out / "cache")


def cells(verdicts: Any, images: ImageSet) -> dict[str, list[Any]]:
    found = {"p_value": verdicts.p_value, "right": verdicts.label == images.y.numpy()}
    if verdicts.disputed is not None:
        found["dispute_p_value"] = verdicts.dispute_p_value
        found["second_right"] = verdicts.second_label == images.y.numpy()

    return {name: values.tolist() for name, values in found.items()}


def fit_and_test(case: Case, sizes: Sizes, device: torch.device, out: Path) -> Run:
    guard = fit(case, sizes.holdout, device, out)
    test = clothing.photographs("test", sizes.clean, guard.classifier)
    preprocessing = fitted(guard).classifier.preprocessing

    run: Run = {}
    for spec, family in (clothing.uploads_suite() | BY_HAND).items():
        name = family if spec in BY_HAND else Attack.parse(spec).method.family
        if case.without and name not in case.without:
            continue

        # These seldom succeed, and cost little.
        count = sizes.images * (2 if family == "transfer" or spec in BY_HAND else 1)
        if len(attacked := clothing.successes(guard, spec, test[:count], out)):
            run[spec] = cells(guard.check(attacked), attacked)
            if not case.without and family in FAMILIES:
                tagged = check_batches(guard, as_a_phone_stores_them(attacked, preprocessing))
                run[f"tagged {spec}"] = cells(tagged, attacked)
    if case.without:
        return run

    files = [Path(test.file(row)) for row in test.rows.tolist()]
    verdicts = guard.check(files)
    run["clean"] = cells(verdicts, test)
    run["other labels"] = int((verdicts.label != own_labels(case.service, guard.classifier, files)).sum())

    some = test[: sizes.edited]
    for name, edit in BENIGN.items():
        edited = edit.applied_to_files(some, file_preprocessing(fitted(guard).classifier, some))
        run[name] = cells(guard.check(edited), some)
    run[PHONE] = cells(check_batches(guard, as_a_phone_stores_them(some, preprocessing)), some)

    # From the model's own pixels, since any service decodes and resizes its files.
    x = to_uint8(test[:TIMED_IMAGES].load())
    ours, bare = race(partial(guard.check, x), bare_model(guard.classifier, x), device, rounds=3)

    if not case.is_released and case.detector == "fusion":
        guard.save(out / f"uploads/{case.service}{'-witness' * bool(case.witness)}.safetensors")
    return run | {"passes": ours / bare}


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


def stopped(column: Column, name: str) -> np.ndarray:
    run, key, rate = column

    return np.array(run.get(name, {}).get(key, [])) <= rate


def percent(flags: np.ndarray) -> float | None:
    return 100 * float(flags.mean()) if len(flags) else None


def print_caught(columns: dict[str, Column], name: str) -> None:
    suite = clothing.uploads_suite()

    def pooled(title: str, specs: list[str]) -> list[Any]:
        flags = [np.concatenate([stopped(column, spec) for spec in specs]) for column in columns.values()]
        return [title, len(flags[0]), *map(percent, flags)]

    def mean_of(title: str, rows: list[list[Any]]) -> list[Any]:
        shares = [[cell for cell in cells if cell is not None] for cells in zip(*rows, strict=True)][2:]
        return [f"**{title}**", "", *(f"**{np.mean(cells):.1f}**" if cells else None for cells in shares)]

    def of_family(family: str) -> list[str]:
        return [spec for spec in suite if suite[spec] == family]

    plain = [pooled(f"`{family}`: {words}", of_family(family)) for family, words in FAMILIES.items()]
    lasting = [pooled(f"A lasting `{spec.partition(':')[0]}`", [spec]) for spec in of_family(LASTING)]
    by_hand = [pooled(f"By hand: {kind.partition(':')[2]}", [spec]) for spec, kind in BY_HAND.items()]

    rows = [
        *plain,
        mean_of("Mean over families", plain),
        *lasting,
        mean_of("Attacks that outlast jitter", lasting),
        *by_hand,
        mean_of("Edits by hand", by_hand),
    ]
    common.table(["Caught, %", "Files", *columns], rows, name)
    common.table(
        ["Caught, %", *columns], [[row[0], *row[2:]] for row in rows if not row[1]], f"{name}, means"
    )


def print_honest(columns: dict[str, Column]) -> None:
    def lost(column: Column, name: str) -> float | None:
        return percent(stopped(column, name)[column[0][name]["right"]])

    def if_tagged(column: Column) -> float:
        flags = {spec: stopped(column, f"tagged {spec}").tolist() for spec in clothing.plain_specs()}
        return clothing.mean_over_families(flags)

    edits = [[name, *(lost(column, name) for column in columns.values())] for name in (*BENIGN, PHONE)]
    common.table(["Right answers lost, %", *columns], edits, "Each honest edit")

    rows = [
        ["Clean photographs stopped", *(percent(stopped(column, "clean")) for column in columns.values())],
        ["Right answers lost", *(lost(column, "clean") for column in columns.values())],
        ["After the worst honest edit", *map(max, list(zip(*edits, strict=True))[1:])],
        ["Families caught, in a file with an orientation tag", *map(if_tagged, columns.values())],
    ]
    common.table(["%", *columns], rows, "Honest")


def print_answers(runs: dict[str, Run]) -> None:
    def second_on_attacks(run: Run) -> float:
        return 100 * float(
            np.mean([np.mean(run[spec]["second_right"]) for spec in clothing.uploads_suite() if spec in run])
        )

    def with_second_label(run: Run) -> float | None:
        is_disputed = stopped((run, "dispute_p_value", FPR), "clean")
        return percent(np.where(is_disputed, run["clean"]["second_right"], run["clean"]["right"]))

    def mistakes(run: Run) -> float | None:
        return percent(~np.array(run["clean"]["right"])[stopped((run, "dispute_p_value", FPR), "clean")])

    rows = {
        "The model's accuracy, %": lambda run: percent(np.array(run["clean"]["right"])),
        "With the second label where disputed, %": with_second_label,
        "Disputed clean photographs that the model has wrong, %": mistakes,
        "Second label right on attacks, %": second_on_attacks,
        "Labels unlike the service's own": lambda run: run["other labels"],
        "A check, in forward passes": lambda run: run["passes"],
    }
    common.table(["", *runs], [[name, *map(cell, runs.values())] for name, cell in rows.items()], "Answers")


def left_out_cases(case: Case) -> list[Case]:
    """Each leaves out a group of families, and one or two kinds of edit. c83937b trained on no such edit."""
    kinds = [] if case.is_released else list(BY_HAND.values())

    return [replace(case, without=(*alike, *kinds[at :: len(ALIKE)])) for at, alike in enumerate(ALIKE)]


def print_all(runs: dict[Case, Run], options: argparse.Namespace) -> None:
    plain, witnessed, control = (
        runs[case] for case in (Case(), Case(witness=options.witness), Case(is_released=True))
    )

    # The least rate at which the control stops as many clean photographs as the witness disputes.
    n_disputed = int(stopped((witnessed, "dispute_p_value", FPR), "clean").sum())
    equal_rate = sorted(control["clean"]["p_value"])[max(n_disputed - 1, 0)]

    def columns(plain: Run, witnessed: Run, control: Run) -> dict[str, Column]:
        return {
            "Flagged": (plain, "p_value", FPR),
            "Disputed": (plain, "dispute_p_value", FPR),
            "Witness: flagged": (witnessed, "p_value", FPR),
            "Witness: disputed": (witnessed, "dispute_p_value", FPR),
            f"{released.COMMIT} at that share": (control, "p_value", equal_rate),
            released.COMMIT: (control, "p_value", FPR),
        }

    def left_out(case: Case) -> Run:
        return {spec: found for one in left_out_cases(case) for spec, found in runs[one].items()}

    letterbox = runs[Case("letterbox")]
    trained = columns(plain, witnessed, control) | {"Letterbox: flagged": (letterbox, "p_value", FPR)}
    print_caught(trained, "Trained on")
    print_honest(trained)
    print_answers({"Default": plain, "With the witness": witnessed, "Letterbox": letterbox})

    if not options.no_left_out:
        by_hand = {spec: control[spec] for spec in BY_HAND if spec in control}
        unseen = [left_out(Case()), left_out(Case(witness=options.witness)), left_out(Case(is_released=True))]
        print_caught(columns(unseen[0], unseen[1], unseen[2] | by_hand), "Left out")


def parser(description: str | None) -> argparse.ArgumentParser:
    """The options that ``measure`` reads."""
    options = common.parser(description)
    options.add_argument("--witness", metavar="SOURCE", default=clothing.WITNESS)
    edited = common.Size(400, 24, "of the test photographs, for each honest edit")
    common.add_sizes(
        options, holdout=clothing.HOLDOUT, clean=clothing.CLEAN, images=clothing.IMAGES, edited=edited
    )

    return options


def measure(cases: list[Case], options: argparse.Namespace) -> dict[Case, Run]:
    sizes = Sizes(options.holdout, options.clean, options.images, options.edited)
    clothing.holdout_and_reference(sizes.holdout, options.out)

    arguments = [(case, sizes, torch.device(options.device), options.out) for case in cases]
    runs = common.measure(fit_and_test, arguments, options.out / "uploads", options.jobs)

    return dict(zip(cases, runs, strict=True))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--no-left-out", action="store_true", help="which takes 15 more fits")
    options = arguments.parse_args()

    compared = [Case(), Case(witness=options.witness), Case(is_released=True)]
    cases = [*compared, Case("letterbox")]
    if not options.no_left_out:
        cases += [one for case in compared for one in left_out_cases(case)]

    print_all(measure(cases, options), options)
