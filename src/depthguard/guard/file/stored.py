"""Saving a guard, and opening one: the container, then the migrations, the codec and the checks."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from depthguard import container, specs
from depthguard.detectors.base import Detector
from depthguard.detectors.registry import DETECTORS
from depthguard.errors import DepthguardError
from depthguard.guard.file.codec import InvalidValue, UnknownPart, pack, unpack
from depthguard.guard.file.migrations import VERSION, migrate
from depthguard.guard.file.validation import check_record
from depthguard.guard.fitted import Record

GUARD_FILE = container.Container(
    "depthguard", VERSION, "guard file", "copy it again from where it was made, or fit it again"
)


class StoredGuard:
    """A guard file, read and verified, before it meets a model."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.record, self._detector_config, self._tensors = _read(self.path)

    def detector(self, device: torch.device | str = "cpu") -> Detector:
        name, _ = specs.split(self.record.spec)
        if name not in DETECTORS:
            raise DepthguardError(
                f"{self.path} uses the unknown detector {name!r}: "
                "upgrade depthguard, or install the plug-in that provides it"
            )

        with _reading(self.path), torch.inference_mode(False):
            tensors = {key: value.to(device, copy=True) for key, value in self._tensors.items()}
            return unpack(DETECTORS[name], self._detector_config, "detector", tensors)


def save_guard(path: str | os.PathLike[str], record: Record, detector: Detector) -> None:
    """Write the file, unless it would not open as the same guard."""
    try:
        config, tensors = _packed(record, detector)
        read_record = unpack(Record, config["guard"], "guard", tensors)
        read_detector = unpack(type(detector), config["detector"], "detector", tensors)
        config_again, tensors_again = _packed(read_record, read_detector)

        if json.dumps(config_again) != json.dumps(config) or tensors_again.keys() != tensors.keys():
            raise InvalidValue("an annotation does not name the tensor or dataclass that its field holds")
    except InvalidValue as error:
        raise DepthguardError(
            f"this guard cannot be saved ({error}): a detector's fields must be tensors, JSON values, "
            "or lists, dicts and dataclasses of these, and be annotated so"
        ) from error

    GUARD_FILE.write(Path(path), config, tensors)


def checksum(record: Record, detector: Detector) -> str | None:
    """That of the file which ``save_guard`` would write. A detector that cannot be stored has none."""
    try:
        config, tensors = _packed(record, detector)
    except InvalidValue:
        return None

    return container.checksum(json.dumps(config), tensors)


def _packed(record: Record, detector: Detector) -> tuple[dict[str, Any], dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}
    config = {
        "guard": pack(record, "guard", tensors),
        "detector": pack(detector, "detector", tensors),
    }

    return config, tensors


def _read(path: Path) -> tuple[Record, Any, dict[str, Tensor]]:
    version, config, tensors = GUARD_FILE.read(path)

    try:
        migrate(version, config, tensors)
        guard_config = config["guard"]
        detector_config = config["detector"]
    except (LookupError, TypeError, ValueError, AttributeError, DepthguardError) as error:
        raise GUARD_FILE.damaged(path, f"its config does not follow format version {version}") from error

    with _reading(path):
        record = unpack(Record, guard_config, "guard", tensors)
        check_record(record)

    return record, detector_config, tensors


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn the codec's errors into one line about the file."""
    try:
        yield
    except UnknownPart as error:
        raise DepthguardError(
            f"{path} holds {error}, which this release cannot read: upgrade depthguard"
        ) from error
    except InvalidValue as error:
        raise GUARD_FILE.damaged(path, error) from error
