"""The detectors by name."""

from typing import Any

from depthguard import specs
from depthguard.detectors.attackdist import AttackDist
from depthguard.detectors.base import Detector
from depthguard.detectors.hamper import Hamper

DETECTORS: dict[str, type[Detector]] = {
    "hamper": Hamper,
    "attackdist": AttackDist,
}


def parse_detector(spec: str) -> tuple[type[Detector], dict[str, Any]]:
    """The class that a spec names, and the options for its ``fit``."""
    name, given = specs.split(spec)
    kind = specs.lookup(name, DETECTORS, "detector")
    return kind, specs.bind(name, given, kind.fit)
