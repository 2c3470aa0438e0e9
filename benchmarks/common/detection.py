"""The usual cases: one detector against some attacks, through the product's `evaluate`."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import depthguard as dg
from benchmarks.common import released
from benchmarks.common.data import MODELS, Bench, first, load, load_model
from benchmarks.common.options import Size, add_sizes, parser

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

        return replace(bench, witness=witness)

    def evaluation_options(self) -> dict[str, Any]:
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
    classifier: dg.Classifier,
    detector: str,
    holdout: Any,
    reference: Any,
    fpr: float = 0.05,
    witness: dg.Classifier | None = None,
    **options: Any,
) -> dg.Guard:
    """``detector`` is a spec to fit, with these ``options``, or a stored guard."""
    if not detector.endswith(".safetensors"):
        return dg.Guard(classifier, detector, fpr, witness=witness).fit(holdout, reference, **options)

    stored = dg.Guard.load(detector, classifier, witness)
    stored.fpr = fpr

    return stored


def evaluate(
    setup: Setup,
    detector: str,
    suite: str,
    attacks: Sequence[str] = (),
    without: Sequence[str] = (),
    rates: Sequence[float] | None = None,
) -> Results:
    """Test the guard that `depthguard fit` makes when it is given no attacks, or a stored guard.

    The detector ``released.COMMIT`` is that release's default.
    """
    bench = setup.load()
    if detector == released.COMMIT:
        tested = released.guard(bench.classifier, bench.holdout, bench.reference, 0.05, without, setup.cache)
    else:
        data = (bench.holdout, bench.reference)
        tested = guard(
            bench.classifier, detector, *data, witness=bench.witness, without=without, cache=setup.cache
        )

    return dg.evaluate(
        tested, bench.test, suite=suite, attacks=attacks, fpr=rates, **setup.evaluation_options()
    )
