"""The options of a run, checked before any long work."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np

from depthguard import specs
from depthguard.atomic import refuse_another_kind, starts_with_text
from depthguard.errors import DepthguardError
from depthguard.evaluation.limits import Limits
from depthguard.evaluation.suites import SUITES
from depthguard.numerics.conformal import check_rate

Folder = str | os.PathLike[str] | None

USUAL_RATES = (0.05, 0.01, 0.005, 0.001)


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    suite: str | None  # None leaves the choice to the images
    attacks: Sequence[str]
    rates: Sequence[float]  # the false-alarm rates to report at
    max_attacked: int | None
    max_clean: int | None
    rounded: bool
    seed: int
    adaptive: bool
    report: bool
    out: Path | None
    cache: Path | None
    command: str
    setting: str | None = None  # of `compare`
    limits: Limits | None = None
    queries: bool = False
    honest: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.suite is not None:
            specs.lookup(self.suite, SUITES, "suite")
        check_limit("max_attacked", self.max_attacked)
        check_limit("max_clean", self.max_clean)

        if not isinstance(self.seed, Integral):
            raise DepthguardError(f"seed={self.seed!r}: give a whole number")
        if self.suite == "adaptive" and not self.adaptive:
            raise DepthguardError(
                "the adaptive suite is the adaptive run: keep the run, or choose another suite"
            )

        if not isinstance(self.honest, Mapping):
            raise DepthguardError(
                "honest= takes a dict from a name to its images, such as {'badges': folder}"
            )
        for images in self.honest.values():
            if isinstance(images, str | os.PathLike) and not Path(images).exists():
                raise DepthguardError(f"{images} does not exist: check the path in --honest")

        for folder in (self.out, self.cache):
            if folder is not None and folder.exists() and not folder.is_dir():
                raise DepthguardError(f"{folder} is a file: give a folder to write in")

        if self.out is not None:
            _refuse_other_files(self.out)


def output_folder(out: Folder) -> Path | None:
    return None if out is None else Path(out)


def cache_folder(out: Folder, cache: Folder) -> Path | None:
    """The cache lies inside the output unless it has a folder of its own."""
    if cache is not None:
        return Path(cache)

    return None if out is None else Path(out) / "cache"


def check_limit(name: str, value: int | None) -> None:
    if value is not None and not (isinstance(value, Integral) and value >= 1):
        raise DepthguardError(f"{name}={value!r}: give a number of images from 1 up")


def given_rates(fpr: Any) -> list[float]:
    """No rate, one or several, as a checked list."""
    if fpr is None:
        return []
    if isinstance(fpr, Iterable) and not isinstance(fpr, str):
        return [check_rate(rate) for rate in fpr]

    return [check_rate(fpr)]


def several(value: Any) -> list[Any]:
    """A list of guards, specs or files, where one may be given bare."""
    if value is None:
        return []

    is_collection = isinstance(value, list | tuple | Set | ValuesView | Iterator)
    is_images_and_labels = isinstance(value, tuple) and len(value) == 2 and np.ndim(value[1]) == 1

    return list(value) if is_collection and not is_images_and_labels else [value]


def call_text(function: str, options: Mapping[str, Any]) -> str:
    """Stands for the command in a run from Python. The guards and images cannot be written out."""
    given = [f"{name}={value!r}" for name, value in options.items() if value not in (None, [])]

    return f"depthguard.{function}(..., {', '.join(given)})"


def distinct_name(name: str, taken: Sequence[str]) -> str:
    candidate = name
    number = 1
    while candidate in taken:
        number += 1
        candidate = f"{name} ({number})"

    return candidate


def _refuse_other_files(out: Path) -> None:
    refuse_another_kind(
        out / "results.json", "depthguard's", partial(starts_with_text, text='"depthguard": ')
    )
    refuse_another_kind(
        out / "report.html", "a report", partial(starts_with_text, text="<title>depthguard report")
    )
    refuse_another_kind(out / "scores.npz", "a report's scores", _holds_scores)


def _holds_scores(path: Path) -> bool:
    with ZipFile(path) as arrays:
        return all(re.match(r"guard\d+_attack\d+_", name) for name in arrays.namelist())
