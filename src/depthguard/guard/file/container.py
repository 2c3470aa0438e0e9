"""The guard file's outer form: safetensors, with a version, a JSON config and a checksum."""

import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from depthguard.atomic import replacing
from depthguard.errors import DepthguardError

FORMAT = "depthguard"
VERSION = 3

_LONGEST_HEADER = 100_000_000  # safetensors' own limit
_REMEDY = "copy it again from where it was made, or fit it again"


def write(path: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    text = json.dumps(config)
    metadata = {
        "format": FORMAT,
        "format_version": str(VERSION),
        "config": text,
        "checksum": checksum(text, tensors),
    }

    # Copies, since safetensors refuses tensors that share memory.
    copies = {name: value.detach().to("cpu", copy=True).contiguous() for name, value in tensors.items()}
    content = safetensors.torch.save(copies, metadata)

    with replacing(path, private=True) as file:
        file.write(content)


def read(path: Path) -> tuple[int, Any, dict[str, Tensor]]:
    """The version, the config and the tensors of a file that is whole."""
    if not path.is_file():
        raise DepthguardError(f"the guard file {path} does not exist: check the path, or fit a guard first")

    metadata = _metadata(path)
    version = _version(path, metadata)

    try:
        tensors = safetensors.torch.load(path.read_bytes())
    except (SafetensorError, KeyError) as error:
        raise altered(path, "its checksum does not match") from error

    text = metadata.get("config", "")
    if metadata.get("checksum") != checksum(text, tensors):
        raise altered(path, "its checksum does not match")

    try:
        return version, json.loads(text), tensors
    except (ValueError, RecursionError) as error:
        raise altered(path, "its config is not JSON") from error


def checksum(config: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(config.encode())

    for name, value in sorted(tensors.items()):
        dtype = str(value.dtype).removeprefix("torch.")
        digest.update(json.dumps([name, dtype, value.shape]).encode())
        if value.numel():
            flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            digest.update(flat.view(torch.uint8).numpy().tobytes())

    return digest.hexdigest()


def altered(path: Path, reason: object) -> DepthguardError:
    return DepthguardError(f"{path} was altered or corrupted, as {reason}: {_REMEDY}")


def _version(path: Path, metadata: dict[str, str]) -> int:
    text = str(metadata.get("format_version"))
    version = int(text) if text.isdecimal() and len(text) < 10 else 0

    if version < 1:
        raise altered(path, "its format version is not valid")
    if version > VERSION:
        raise DepthguardError(
            f"{path} has the newer format version {version}, and this release reads up to {VERSION}: "
            "upgrade depthguard"
        )

    return version


def _metadata(path: Path) -> dict[str, str]:
    """Read the header by hand, since safetensors does not tell a cut file from a foreign one."""
    size = path.stat().st_size
    truncated = DepthguardError(f"{path} is truncated, at {size} bytes: {_REMEDY}")
    foreign = DepthguardError(f"{path} is not a guard file: give one that `depthguard fit` wrote")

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
        is_ours = metadata["format"] == FORMAT
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        is_ours = False

    if not is_ours:
        was_ours = all(key in raw_header for key in (b"format_version", b"checksum", b"config"))
        raise altered(path, "its header is not valid") if was_ours else foreign
    if size < full_size:
        raise truncated

    return metadata
