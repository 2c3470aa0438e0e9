"""``--model SOURCE`` to a Classifier."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from depthguard import specs
from depthguard.errors import DepthguardError, first_line
from depthguard.models.backend import Source, is_function
from depthguard.models.checkpoints import load_weights, read_checkpoint
from depthguard.models.classifier import Classifier, for_shape
from depthguard.models.hf_models import load_hf
from depthguard.models.locations import anchored, kind_of
from depthguard.models.model_files import load_onnx, load_torchscript
from depthguard.models.named_code import named_in_code
from depthguard.models.remote_models import load_remote
from depthguard.models.timm_models import load_timm
from depthguard.models.zoo import ZOO

_FORMS = (
    "path/to/file.py:factory, package.module:factory, zoo:NAME, timm:NAME, hf:NAME, FILE.onnx, "
    "a TorchScript file, or http://HOST/v2/models/NAME"
)


def build(
    source: str, weights: str | os.PathLike[str] | None, device: str | torch.device, *, trusts_logits: bool
) -> Classifier:
    """The frozen model, with whatever its source says of it. ``trusts_logits`` is as for ``load_hf``."""
    device = _usable_device(device)
    source = _canonical(source)
    if weights is not None and kind_of(source) in ("onnx", "address"):
        raise DepthguardError("an ONNX file or an endpoint has its own weights: leave out --weights")

    weights_path = None if weights is None else Path(weights).expanduser().resolve()
    state = None if weights_path is None else read_checkpoint(weights_path)

    # Building a model draws its initial weights, which must not move the caller's random stream.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        classifier = _from_back_end(source, state, trusts_logits)
        if weights_path is not None and state is not None:
            load_weights(classifier.model, state, weights_path)
        _freeze(classifier.model.to(device))

    built_from = Source(source, None if weights_path is None else str(weights_path))
    return classifier.replace(backend=replace(classifier.backend, source=built_from))


def _from_back_end(source: str, state: Mapping[str, Tensor] | None, trusts_logits: bool) -> Classifier:
    kind = kind_of(source)
    name = source.partition(":")[2]

    if kind == "zoo":
        return _from_zoo(name, state)
    if kind == "timm":
        return load_timm(name, state)
    if kind == "hf":
        return load_hf(name, trusts_logits=trusts_logits)
    if kind == "onnx":
        return load_onnx(Path(source))
    if kind == "file":
        return Classifier(load_torchscript(Path(source)))
    if kind == "address":
        return Classifier(load_remote(source))

    return Classifier(_call_factory(source))


def _freeze(model: nn.Module) -> None:
    """Not by eval() or requires_grad_(), which exported and scripted models refuse."""
    for module in model.modules():
        module.training = False
    for parameter in model.parameters():
        parameter.requires_grad = False


def _canonical(source: str) -> str:
    """The source as a guard remembers it."""
    source = source.strip()
    kind = kind_of(source)
    if kind in ("onnx", "file"):
        return str(anchored(Path(source).expanduser()))

    return f"{kind}:{_hub_name(source.partition(':')[2])}" if kind in ("timm", "hf") else source


def _hub_name(name: str) -> str:
    """A folder is remembered by its full path, so that a guard finds it from anywhere."""
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return str(folder.resolve())

    if not name or folder.is_absolute() or name.startswith(".") or folder.is_file():
        raise DepthguardError(
            f"there is no model folder {name!r}: give a model's name, or the folder with its config.json"
        )

    return name


def _from_zoo(name: str, state: Mapping[str, Tensor] | None) -> Classifier:
    entry = specs.lookup(name.lower().replace("-", ""), ZOO, "zoo model")
    if state is None:
        raise DepthguardError(f"zoo:{name} is only an architecture: give its weights with --weights")

    return for_shape(Classifier(entry.build(state)), entry.shape)


def _call_factory(source: str) -> nn.Module | Callable[..., Any]:
    with named_in_code(source, "model", _FORMS) as factory:
        try:
            model = factory()
        except Exception as error:
            raise DepthguardError(
                f"{source} raised {type(error).__name__} ({first_line(error)}): "
                "it must build the model with no arguments"
            ) from error

    if model is None or not is_function(model):
        raise DepthguardError(
            f"{source} returned a {type(model).__name__}: return a torch.nn.Module or a function"
        )

    return model


def _usable_device(name: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DepthguardError(f"cannot use device '{name}' ({first_line(error)[:80]}): try cpu") from error
