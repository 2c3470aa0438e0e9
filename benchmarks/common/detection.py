"""The usual cases: one detector against some attacks, through the product's `evaluate` or `compare`."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import depthguard as dg
from benchmarks.common.data import MODELS, Bench, first, load, load_model
from benchmarks.common.options import Size, add_sizes, parser
from depthguard.evaluation.metrics import separation

Results = dict[str, Any]  # what results.json holds

SIZES = {
    "holdout": Size(1600, 100, "clean images, of which five eighths fit a guard and the rest calibrate it"),
    "reference": Size(10_000, 200, "training images that describe the classes"),
    "clean": Size(500, 20, "test images, which are the negatives"),
    "images": Size(100, 4, "of the test images, to attack"),
}


@dataclass(frozen=True)
class Setup:
    """A data set, and how much of it a case uses."""

    data: str
    holdout: int
    reference: int
    clean: int
    images: int
    device: str
    cache: Path
    witness: str | None = None

    def __str__(self) -> str:
        """The device and the cache say where a case runs, so they are no part of its name."""
        sizes = ", ".join(f"{name} {getattr(self, name)}" for name in SIZES)
        witness = f", witness {self.witness}" if self.witness else ""

        return f"{self.data}, {sizes}{witness}"

    def load(self) -> Bench:
        bench = self.load_all()

        return replace(
            bench,
            holdout=first(bench.holdout, self.holdout),
            reference=first(bench.reference, self.reference),
            test=first(bench.test, max(self.clean, self.images)),
        )

    def load_all(self) -> Bench:
        """Without the limits on size."""
        bench = load(self.data, self.device)
        if self.witness is None:
            return bench

        witness = (
            dg.load_classifier(self.witness, device=self.device)
            if ":" in self.witness
            else load_model(self.data, self.device, self.witness)
        )

        return replace(bench, classifier=bench.classifier.with_witness(witness))

    def evaluation_options(self) -> dict[str, Any]:
        """What `evaluate` and `compare` both take."""
        return {
            "max_attacked": self.images,
            "max_clean": max(self.clean, self.images),
            "cache": self.cache,
            "adaptive": False,
            "report": False,
        }


def setup_parser(description: str | None, **sizes: Size) -> argparse.ArgumentParser:
    """The options that ``setup`` reads. ``sizes`` adds to them, or replaces some."""
    options = parser(description)
    options.add_argument("--data", choices=MODELS, default="cifar10")
    options.add_argument(
        "--witness", metavar="FILE", help="hf:NAME, or weights in the data folder or runs/DATA"
    )
    add_sizes(options, **(SIZES | sizes))

    return options


def setup(options: argparse.Namespace) -> Setup:
    sizes = {name: getattr(options, name) for name in SIZES}

    return Setup(
        options.data, **sizes, device=options.device, cache=options.out / "cache", witness=options.witness
    )


def guard(
    classifier: dg.Classifier, detector: str, holdout: Any, reference: Any, fpr: float = 0.05, **options: Any
) -> dg.Guard:
    """``detector`` is a spec to fit, with these ``options``, or a stored guard."""
    if not detector.endswith(".safetensors"):
        return dg.Guard(classifier, detector, fpr).fit(holdout, reference, **options)

    stored = dg.Guard.load(detector, classifier)
    stored.fpr = fpr

    return stored


def evaluate(
    setup: Setup,
    detector: str,
    suite: str,
    attacks: Sequence[str] = (),
    rounded: bool = True,
    without: Sequence[str] = (),
) -> Results:
    """Test the guard that `depthguard fit` makes when it is given no attacks, or a stored guard.

    Beside what results.json holds, "scores" has the guard's scores: those of the clean images, and
    under "attacked" those of each attack's successes.
    """
    bench = setup.load()
    tested = guard(
        bench.classifier, detector, bench.holdout, bench.reference, without=without, cache=setup.cache
    )

    with TemporaryDirectory() as out:
        options = setup.evaluation_options()
        results = dg.evaluate(
            tested, bench.test, suite=suite, attacks=attacks, rounded=rounded, out=out, **options
        )

        return results | {"scores": _read_scores(Path(out, "scores.npz"), list(results["attacks"]))}


def compare(setup: Setup, detector: str, setting: str, attacks: Sequence[str], fitting: int) -> Results:
    """Test a detector that learns from the attacks, which are made on ``fitting`` holdout images."""
    bench = setup.load()

    return dg.compare(
        bench.classifier,
        bench.holdout,
        bench.test,
        detector,
        reference=bench.reference,
        suite="none",
        setting=setting,
        attacks=attacks,
        max_fitting=fitting,
        **setup.evaluation_options(),
    )


def pooled(results: Results, attacks: Sequence[str]) -> dict[str, Any]:
    """The metrics of several attacks' successes taken together, from what ``evaluate`` returns."""
    scores = results["scores"]
    attacked = np.concatenate([scores["attacked"][name] for name in attacks])

    return dict(separation(np.array(scores["clean"]), attacked))


def _read_scores(path: Path, attacks: list[str]) -> dict[str, Any]:
    scores: dict[str, Any] = {"clean": [], "attacked": {}}

    with np.load(path) as file:
        for index, name in enumerate(attacks):
            if f"guard0_attack{index}_attacked" in file:
                scores["clean"] = file[f"guard0_attack{index}_clean"].tolist()
                scores["attacked"][name] = file[f"guard0_attack{index}_attacked"].tolist()

    return scores
