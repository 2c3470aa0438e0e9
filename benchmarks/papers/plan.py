"""How much of each data set a paper's tables use, and how their cases are run."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from benchmarks import common

TITLES = {
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "tiny-imagenet": "Tiny ImageNet",
    "svhn": "SVHN",
    "mnist": "MNIST",
}


@dataclass(frozen=True)
class Sizes:
    clean: int  # test images, which are the negatives
    images: int  # of those, to attack; only those that the model has right count
    fitting: int = 0  # holdout images that each attack is run on, for a detector to learn from
    holdout: int = 1600
    reference: int = 10_000
    fusion: str = "fusion"


FEW = Sizes(clean=20, images=6, fitting=12, holdout=100, reference=200, fusion="fusion:effort=quick")


@dataclass(frozen=True)
class Plan:
    options: argparse.Namespace
    sizes: Mapping[str, Sizes]  # of the data sets that are at hand

    @classmethod
    def of(cls, options: argparse.Namespace, usual: Mapping[str, Sizes]) -> "Plan":
        given = {name: size for name in ("clean", "images", "fitting") if (size := getattr(options, name))}
        sizes = {
            data: replace(FEW if options.few else usual[data], **given)
            for data in usual
            if data in options.data
        }

        return cls(options, sizes)

    def setup(self, data: str) -> common.Setup:
        sizes = self.sizes[data]
        counts = (sizes.holdout, sizes.reference, sizes.clean, sizes.images)

        return common.Setup(data, *counts, self.options.device, self.options.out / "cache")

    def each(self, function: Callable[..., Any], data: str, cases: Mapping[str, tuple]) -> dict[str, Any]:
        """``function(setup, *case)``, under the name of each case."""
        whole = [(self.setup(data), *case) for case in cases.values()]
        results = common.measure(function, whole, self.options.out / "papers", self.options.jobs)

        return dict(zip(cases, results, strict=True))

    def one(self, function: Callable[..., Any], data: str, *case: Any) -> Any:
        return self.each(function, data, {"": case})[""]


def beside(ours: str | None, published: float | None) -> str | None:
    """A cell, with the published figure in brackets."""
    return ours if published is None else f"{ours or '–'} [{round(published, 1):g}]"
