"""HAMPER's published AUROCs, in percent.

hamper.csv has Tables 5, 6 and 8: each setting's figure. Their means by norm are those of Tables 1, 2 and 9.
"""

import csv
from functools import cache
from pathlib import Path
from statistics import mean

# Table 9, by norm and over all settings. Mahalanobis's own table cannot be read in our copy of the paper.
MAHALANOBIS = {
    "svhn": (91.5, 87.6, 98.0, 100.0, 94.3),
    "cifar10": (91.7, 86.0, 98.3, 81.5, 93.4),
    "cifar100": (86.7, 78.6, 71.4, 93.0, 76.7),
    "tiny-imagenet": (99.0, 100.0, 99.8, 100.0, 99.7),
}
# Table 10, on CIFAR-10: CW with a confidence of 30, and targeted.
HARDER_CW = {
    "aware hamper": (100.0, 100.0),
    "aware lid": (54.0, 37.3),
    "aware kd-bu": (50.1, 52.6),
    "blind hamper": (96.9, 97.8),
    "blind nss": (62.0, 46.9),
}
# Table 4: the seconds to fit and to test, on a V100.
SECONDS = {"nss": (30, 55), "kd-bu": (30, 120), "lid": (240, 2100), "hamper": (120, 120)}


@cache
def _rows(data: str) -> list[dict[str, str]]:
    with Path(__file__).with_name("hamper.csv").open(newline="", encoding="utf-8") as file:
        return [row for row in csv.DictReader(file) if row["data"] == data]


def by_setting(data: str, column: str, specs: list[str]) -> dict[str, float]:
    """``specs`` are the paper's settings for the data, in its order. Empty for a detector that it lacks."""
    return {spec: float(row[column]) for spec, row in zip(specs, _rows(data), strict=True) if column in row}


def mean_of(figures: dict[str, float], specs: list[str]) -> float | None:
    return mean(figures[spec] for spec in specs) if figures and specs else None
