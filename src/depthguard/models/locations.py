"""What a source names, and where a model's files are once they have been moved together with a guard."""

import os
import re
from pathlib import Path, PureWindowsPath

from depthguard.models.backend import Source

_LEVELS_UP = 2  # from the guard's folder
_HUBS = ("zoo", "timm", "hf")
_ADDRESS = re.compile(r"://|^[^/\\]*:([^/\\]*@|\d+/)")  # also one whose scheme was forgotten
_MODEL_SUFFIXES = (".pt", ".pth", ".pt2", ".ts", ".torchscript", ".jit", ".safetensors", ".ckpt", ".bin")


def kind_of(source: str) -> str:
    """One of zoo, timm, hf, address, onnx, file and factory."""
    source = source.strip()
    if source.partition(":")[0] in _HUBS:
        return source.partition(":")[0]

    module, _, factory = source.rpartition(":")
    is_code = module.endswith(".py") and "://" not in source  # whatever its folders are called
    if _ADDRESS.search(source) and not is_code:
        return "address"
    if source.lower().endswith(".onnx"):
        return "onnx"

    if (module and factory.isidentifier()) or source.endswith(".py"):
        return "factory"

    is_file = source.lower().endswith(_MODEL_SUFFIXES) or os.path.isfile(source)  # noqa: PTH113, never raises
    return "file" if is_file else "factory"


def local_file(source: str | None) -> Path | None:
    """The file that a source names: an ONNX or TorchScript model, or a factory's code."""
    if source is None:
        return None
    if kind_of(source) in ("onnx", "file"):
        return Path(source.strip()).expanduser()

    code = source.strip().rpartition(":")[0]
    return Path(code).expanduser() if code.endswith(".py") else None


def file_and_entry(weights: str) -> tuple[str, str | None]:
    """``last.pt:state_dict_ema`` names one entry of a checkpoint."""
    found = re.fullmatch(r"(.+\.\w+):([A-Za-z_]\w*)", weights)

    return (found[1], found[2]) if found else (weights, None)


def anchored(file: Path) -> Path:
    """The full path. A link keeps its own name, which tells the file's format."""
    return file.parent.resolve() / file.name


def moved(source: Source, guard_file: Path) -> Source:
    """The source with its model and its weights where they are now."""
    kind, _, folder = source.name.partition(":")

    name = source.name
    if kind in ("timm", "hf") and PureWindowsPath(folder).root:
        name = f"{kind}:{_place(folder, guard_file)}"
    elif kind_of(name) == "onnx":
        name = _place(name, guard_file)

    if source.weights is None:
        return Source(name)

    file, _ = file_and_entry(source.weights)
    return Source(name, source.weights.replace(file, _place(file, guard_file), 1))


def _place(remembered: str, guard_file: Path) -> str:
    """The remembered path. If that is gone, its longest ending that exists beside the guard or above it."""
    parts = PureWindowsPath(remembered).parts[1:]  # this reads the paths of every system
    home = guard_file.parent.resolve()
    folders = [home, *home.parents[:_LEVELS_UP]]

    endings = [Path(*parts[start:]) for start in range(len(parts))]
    places = [remembered, *(str(folder / ending) for ending in endings for folder in folders)]

    return next(filter(os.path.exists, places), remembered)
