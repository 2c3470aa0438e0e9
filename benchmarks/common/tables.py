"""Markdown tables, and their cells."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np


def table(header: Sequence[str], rows: Iterable[Iterable[Any]], name: str) -> None:
    """Print Markdown. Floats get one decimal, and None a dash. The docs call a table by its ``name``."""
    print(f"### {name}\n")

    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(_cell, row)) + " |")
    print()


def excerpt(lines: Iterable[str], name: str) -> None:
    """Print what a command said, which the docs place as they do a table."""
    print(f"### {name}\n", "```text", *lines, "```\n", sep="\n")


def percent(share: Mapping[str, Any]) -> float | None:
    """A share of results.json."""
    return None if share["rate"] is None else 100 * share["rate"]


def auroc(metrics: Sequence[Mapping[str, Any] | None], weights: Sequence[int] | None = None) -> str | None:
    """The mean AUROC of some attacks, ± the mean half-width of their 95% intervals.

    The attacks share their images, so their errors do not cancel as independent ones would. The deviation
    of a mean is at most the mean of the deviations, however they are correlated.
    """
    scored = [item for item in metrics if item]
    if not scored:
        return None

    mean = np.average([item["auroc"] for item in scored], weights=weights)
    width = np.average([np.ptp(item["intervals"]["auroc"]) for item in scored], weights=weights)

    return f"{100 * mean:.1f} ± {100 * width / 2:.1f}"


def _cell(value: Any) -> str:
    if value is None:
        return "–"

    return f"{value:.1f}" if isinstance(value, float) else str(value)
