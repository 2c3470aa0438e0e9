"""Bringing the config of an older file up to the current version, one version at a time.

A step edits plain JSON values in place, and spells out what the old release did. It uses none of today's
classes or defaults, which may change. Tensors are referred to by name, so moving a name moves the tensor.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from depthguard import specs

VERSION = 4

Config = dict[str, Any]
Step = Callable[[Config, dict[str, Tensor]], None]


def _guard_1_to_2(guard: Config, tensors: dict[str, Tensor]) -> None:
    guard["per_class"] = None
    guard["witness"] = None

    model = guard["model"]
    model["preprocessing"] |= {"always_resize": False, "bits": None, "bgr": False}
    model["outputs"] = {"name": None, "probabilities": False}
    model["probes"] = None


def _guard_2_to_3(guard: Config, tensors: dict[str, Tensor]) -> None:
    """Version 2 had one way to resize, a central window, and no class was set apart."""
    guard["uneven"] = {}
    guard["protected"] = []

    for model in filter(None, (guard["model"], guard["witness"])):
        model["outputs"]["features"] = False

        preprocessing = model["preprocessing"]
        preprocessing["resize"] = {
            "@type": "window",
            "share": preprocessing.pop("crop"),
            "interpolation": preprocessing.pop("interpolation"),
            "margin_rounds_down": preprocessing.pop("margin_rounds_down"),
            "crops_every_file": preprocessing.pop("always_resize") or False,
            "takes_arrays": preprocessing.pop("resize_arrays"),
        }


def _guard_3_to_4(guard: Config, tensors: dict[str, Tensor]) -> None:
    """Version 3 gave one verdict, by the highest logit, and had one calibration for all files."""
    guard |= {"cutoff": None, "disputes": None, "several_readings": None}

    for model in filter(None, (guard["model"], guard["witness"])):
        resize = model["preprocessing"]["resize"] or {}
        if resize.get("@type") == "function":
            resize["by_colours"] = False
        elif resize.get("@type") in ("transformers", "timm"):
            resize["probes"] = None


def _attackdist_1_to_2(detector: Config, tensors: dict[str, Tensor]) -> None:
    """Version 1 held a spec with only the options that were given, and left the rest to these defaults."""
    defaults: dict[str, dict[str, str]] = {
        "deepfool": {"norm": "2", "steps": "50", "rivals": "9", "overshoot": "0.02"},
        "cw": {"norm": "2", "steps": "30", "searches": "4", "confidence": "0"},
        "brendel-bethge": {"norm": "2", "steps": "50"},
        "pgd": {"norm": "inf", "steps": "20"},
        "bim": {"norm": "inf", "steps": "10"},
        "fgsm": {"norm": "inf"},
    }
    unset = {"cw": ["target"], "pgd": ["step"], "bim": ["step"]}

    name, given = specs.split(detector["attack"])
    detector["attack"] = name
    detector["options"] = dict.fromkeys(["eps", *unset.get(name, [])]) | defaults[name] | given


def _families_1_to_2(detector: Config, tensors: dict[str, Tensor]) -> None:
    """Version 1 did not say which attacks were learnt from. Only hamper noted that they were the user's."""
    detector["families"] = ["given"] if detector.get("aware") else []


def _fusion_1_to_2(detector: Config, tensors: dict[str, Tensor]) -> None:
    """Version 1 named its groups of signals, and kept what they had learnt beside the names."""
    signals = detector["signals"]
    learnt: dict[str, Config] = {
        "confidence": {},
        "depth": {"blocks": signals.pop("depths")},
        "texture": {"whitening": None},
        "views": {"views": signals.pop("views")},
        "counter": {"steps": signals.pop("steps"), "scales": 0},
    }
    signals["groups"] = [{"@type": name} | learnt[name] for name in signals["groups"]]

    tests = detector["judge"]["panel"]
    if tests is not None:
        tests["ensembles"] = {"committee": tests.pop("committee")}

    detector["families"] = sorted(detector["trained_on"])
    detector["edits"] = ["jpeg", "noise", "blur", "brightness"]
    detector["held_out"] = None


def _fusion_2_to_3(detector: Config, tensors: dict[str, Tensor]) -> None:
    detector["gates"] = []
    detector["feedback"] = None


def _fusion_3_to_4(detector: Config, tensors: dict[str, Tensor]) -> None:
    """A backbone was frozen."""
    detector["dispute"] = None

    for group in detector["signals"]["groups"]:
        if group["@type"] == "backbone":
            group["changes"] = {}


# Under each old version, the steps that lead to the next. A detector that did not change needs none.
GUARD_STEPS: dict[int, Step] = {
    1: _guard_1_to_2,
    2: _guard_2_to_3,
    3: _guard_3_to_4,
}
DETECTOR_STEPS: dict[tuple[int, str], Step] = {
    (1, "attackdist"): _attackdist_1_to_2,
    (1, "fusion"): _fusion_1_to_2,
    (1, "fusion-clean"): _fusion_1_to_2,
    (1, "hamper"): _families_1_to_2,
    (1, "kd-bu"): _families_1_to_2,
    (1, "lid"): _families_1_to_2,
    (1, "mahalanobis"): _families_1_to_2,
    (1, "nss"): _families_1_to_2,
    (2, "fusion"): _fusion_2_to_3,
    (2, "fusion-clean"): _fusion_2_to_3,
    (3, "fusion"): _fusion_3_to_4,
    (3, "fusion-clean"): _fusion_3_to_4,
}


def migrate(version: int, config: Config, tensors: dict[str, Tensor]) -> None:
    """Update, in place, what was read from a file of that version."""
    for old in range(version, VERSION):
        if old in GUARD_STEPS:
            GUARD_STEPS[old](config["guard"], tensors)

        name, _ = specs.split(config["guard"]["spec"])
        if (old, name) in DETECTOR_STEPS:
            DETECTOR_STEPS[old, name](config["detector"], tensors)
