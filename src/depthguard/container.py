"""The outer form of guard files, histories and cache entries: safetensors, with a version and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from depthguard.atomic import replacing
from depthguard.errors import DepthguardError

_LONGEST_HEADER = 100_000_000  # safetensors' own limit


class Content(NamedTuple):
    version: int
    config: Any  # JSON values, or None
    tensors: dict[str, Tensor]


@dataclass(frozen=True)
class Container:
    """One kind of file."""

    format: str
    version: int  # the one that is written. All up to it are read
    noun: str
    remedy: str  # for a file that is missing or damaged

    def encode(self, config: Any, tensors: Mapping[str, Tensor]) -> bytes:
        metadata = {"format": self.format, "format_version": str(self.version)}
        if config is not None:
            metadata["config"] = json.dumps(config)
        metadata["checksum"] = checksum(metadata.get("config", ""), tensors)

        # Copies, since safetensors refuses tensors that share memory.
        return safetensors.torch.save({name: _plain_copy(value) for name, value in tensors.items()}, metadata)

    def write(self, path: Path, config: Any, tensors: Mapping[str, Tensor]) -> None:
        content = self.encode(config, tensors)

        with replacing(path, keep_access=True) as file:
            file.write(content)

    def read(self, path: Path) -> Content:
        """Only a file that is whole."""
        if not path.is_file():
            raise DepthguardError(f"the {self.noun} {path} does not exist: check the path")

        try:
            metadata = self._metadata(path)
            version = self._version(path, metadata)
            with safe_open(path, "pt") as file:
                # Copies, since the library maps the file, which may be written over later.
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except OSError as error:
            raise DepthguardError(f"the {self.noun} {path} cannot be read: check its permissions") from error
        except SafetensorError as error:
            raise self.damaged(path, "its tensors do not fit its header") from error

        text = metadata.get("config", "")
        if metadata.get("checksum") != checksum(text, tensors):
            raise self.damaged(path, "its checksum does not match")

        try:
            return Content(version, json.loads(text) if text else None, tensors)
        except (ValueError, RecursionError) as error:
            raise self.damaged(path, "its config is not JSON") from error

    def holds(self, path: Path) -> bool:
        """Whether a file was written as this kind, even if it is damaged now."""
        with path.open("rb") as file:
            header_length = int.from_bytes(file.read(8), "little")
            return f'"format":"{self.format}"'.encode() in file.read(min(header_length, _LONGEST_HEADER))

    def damaged(self, path: Path, reason: object) -> DepthguardError:
        return DepthguardError(f"the {self.noun} {path} was altered or damaged, as {reason}: {self.remedy}")

    def _version(self, path: Path, metadata: dict[str, str]) -> int:
        text = str(metadata.get("format_version"))
        version = int(text) if text.isdecimal() and len(text) < 10 else 0

        if version < 1:
            raise self.damaged(path, "its format version is not valid")
        if version > self.version:
            raise DepthguardError(
                f"{path} has the newer format version {version}, and this release reads up to "
                f"{self.version}: upgrade depthguard"
            )

        return version

    def _metadata(self, path: Path) -> dict[str, str]:
        """Read the header by hand, since safetensors does not tell a cut file from a foreign one."""
        size = path.stat().st_size
        truncated = DepthguardError(f"{path} is truncated, cut short at {size} bytes: {self.remedy}")
        foreign = DepthguardError(f"{path} is not a {self.noun}: give one that depthguard wrote")

        with path.open("rb") as file:
            header_length = int.from_bytes(file.read(8), "little")
            if header_length > _LONGEST_HEADER:
                raise foreign
            if size < 8 + header_length:
                raise truncated
            raw_header = file.read(header_length)

        try:
            header = json.loads(raw_header)
            metadata = header.pop("__metadata__")
            ends = [entry["data_offsets"][1] for entry in header.values()]
            full_size = 8 + header_length + max(ends, default=0)
            kind = metadata["format"]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            was_ours = b"format_version" in raw_header and b"checksum" in raw_header
            raise self.damaged(path, "its header is not valid") if was_ours else foreign from None

        if kind != self.format:
            raise foreign
        if size < full_size:
            raise truncated

        return metadata


def checksum(config: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(config.encode())

    for name, value in sorted(tensors.items()):
        dtype = str(value.dtype).removeprefix("torch.")
        digest.update(json.dumps([name, dtype, value.shape]).encode())
        if value.numel():
            digest.update(_plain_copy(value.flatten()).view(torch.uint8).numpy().data)

    return digest.hexdigest()


def _plain_copy(value: Tensor) -> Tensor:
    return value.detach().cpu().clone(memory_format=torch.contiguous_format)
