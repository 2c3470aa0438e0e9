"""A model that is one file: ONNX or TorchScript. Other files get an answer that says what they are."""

import os
import warnings
import zipfile
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from depthguard.errors import DepthguardError, first_line, import_extra
from depthguard.models.classifier import Classifier

_OTHER_FRAMEWORKS = (".h5", ".hdf5", ".keras", ".pb", ".tflite", ".mlmodel", ".msgpack", ".pdmodel")
_EXPORTED_ENTRIES = {"archive_format", "serialized_exported_program.json"}


def import_runtime() -> ModuleType:
    # ONNX Runtime reports to its maker unless this is set first, and a guard must not cause a connection.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

    return import_extra("onnxruntime", "onnx")


def load_onnx(path: Path) -> Classifier:
    _require_file(path)

    import_runtime()
    import_extra("onnx", "onnx")
    from depthguard.models.onnx.graph import read_graph
    from depthguard.models.onnx.model import OnnxModel

    graph = read_graph(path)
    return Classifier(OnnxModel(graph), classes=graph.classes)


def files_behind(path: Path) -> set[Path]:
    """The file, and for an ONNX model those of its external weights."""
    if path.suffix.lower() != ".onnx" or not path.is_file():
        return {path}

    import_extra("onnx", "onnx")
    from depthguard.models.onnx.graph import external_files

    return {path, *external_files(path)}


def load_torchscript(path: Path) -> nn.Module:
    """This runs the code in the file."""
    _require_file(path)
    entries = _entries(path)
    if "constants.pkl" not in entries:
        raise DepthguardError(
            f"{path} is neither TorchScript nor named FILE.onnx: if it holds weights, give it as --weights, "
            "with the code that builds the model as --model file.py:factory"
        )

    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return torch.jit.load(path, map_location="cpu")
    except Exception as error:
        raise DepthguardError(
            f"cannot load the TorchScript file {path} ({first_line(error)[:160]}): "
            "save it again with this release of torch, or export the model to ONNX"
        ) from error


def refuse_whole_model(path: Path) -> None:
    """For a file that was given as weights."""
    entries = _entries(path)
    if "constants.pkl" in entries or path.suffix.lower() == ".onnx":
        form = "TorchScript" if entries else "ONNX"
        raise DepthguardError(f"{path} is a whole model in {form}: give it as --model, with no --weights")


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise DepthguardError(f"the model file {path} does not exist: name it with --model")


def _entries(path: Path) -> set[str]:
    """The names in an archive that torch wrote, without their folders. Other kinds of model are refused."""
    if path.suffix.lower() in _OTHER_FRAMEWORKS:
        raise DepthguardError(
            f"{path} is from another framework, such as Keras: convert it to ONNX, or give "
            "--model file.py:factory for a function that loads it and returns its predict function"
        )

    try:
        with zipfile.ZipFile(path) as archive:
            entries = {name.rpartition("/")[2] for name in archive.namelist()}
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return set()

    if entries & _EXPORTED_ENTRIES:
        raise DepthguardError(
            f"{path} is a torch.export archive, which is not read: convert it with torch.onnx.export, or "
            "give --model file.py:factory for a function that returns torch.export.load(path).module()"
        )

    return entries
