"""``--model SOURCE`` to a Classifier."""

import os
import runpy
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from depthguard import specs
from depthguard.errors import DepthguardError, first_line, warn
from depthguard.models.checkpoints import load_weights, read_checkpoint
from depthguard.models.classifier import Classifier, Source
from depthguard.models.hf_models import load_hf
from depthguard.models.preprocessing import Preprocessing
from depthguard.models.timm_models import load_timm
from depthguard.models.zoo import ZOO

_FORMS = "path/to/file.py:factory, package.module:factory, zoo:NAME, timm:NAME or hf:NAME"


def runs_user_code(source: str) -> bool:
    """Such a source is imported only when the caller names it, never because a guard file does."""
    return source.strip().partition(":")[0] not in ("zoo", "timm", "hf")


def load_classifier(
    source: str,
    weights: str | os.PathLike[str] | None = None,
    *,
    mean: Any = None,
    std: Any = None,
    size: int | tuple[int, int] | None = None,
    device: str | torch.device = "cpu",
) -> Classifier:
    """Build the model that ``source`` names, as the command line's ``--model`` does."""
    target = _device(device)
    path = None if weights is None else Path(weights).expanduser().resolve()
    state = None if path is None else read_checkpoint(path)
    source = source.strip()
    kind, _, name = source.partition(":")
    if kind in ("timm", "hf"):
        name = _hub_name(name)
        source = f"{kind}:{name}"
    # Building a model draws its initial weights, which must not move the caller's random stream.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        if kind == "zoo":
            classifier = _from_zoo(name, state, normalised=mean is not None)
        elif kind == "timm":
            classifier = load_timm(name, state)
        elif kind == "hf":
            classifier = load_hf(name)
        else:
            classifier = Classifier(_call_factory(source))
        classifier.preprocessing = classifier.preprocessing.overridden(mean, std, size)
        if path is not None and state is not None:
            load_weights(classifier.model, state, path)
        # Not eval() or requires_grad_(), which exported and scripted models refuse.
        for module in classifier.model.to(target).modules():
            module.training = False
        for parameter in classifier.model.parameters():
            parameter.requires_grad = False
    classifier.source = Source(source, str(path) if path else None)
    return classifier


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


def _from_zoo(name: str, state: Mapping[str, Tensor] | None, *, normalised: bool) -> Classifier:
    entry = specs.lookup(name.lower().replace("-", ""), ZOO, "zoo model")
    if state is None:
        raise DepthguardError(f"zoo:{name} is only an architecture: give its weights with --weights")
    if entry.shape[0] == 3 and not normalised:
        warn(
            f"zoo:{name} was given no normalisation, and most weights for it need one: "
            "give --mean and --std as in its training, or --mean 0 --std 1 if it had none"
        )
    classifier = Classifier(entry.build(state))
    classifier.preprocessing = Preprocessing(channels=entry.shape[0], size=entry.shape[1:])
    return classifier


def _call_factory(source: str) -> nn.Module:
    where, _, name = source.rpartition(":")
    if not where or not name.isidentifier():
        raise DepthguardError(f"cannot read the model source {source!r}: write {_FORMS}")
    is_file = where.endswith(".py")
    if is_file and not Path(where).is_file():
        raise DepthguardError(f"the model file {where} does not exist: check the path in --model")
    # As under `python file.py` and `python -m module`, the code finds its neighbours.
    folder = str(Path(where).resolve().parent if is_file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        names = runpy.run_path(where, run_name=Path(where).stem) if is_file else vars(import_module(where))
        model = names[name]() if name in names else None
    except Exception as error:
        raise DepthguardError(
            f"{source} raised {type(error).__name__} ({first_line(error)}): "
            "it must build the model with no arguments"
        ) from error
    finally:
        sys.path.remove(folder)
    if name not in names:
        raise DepthguardError(f"{where} defines no {name!r}: name a function that returns the model")
    if not isinstance(model, nn.Module):
        raise DepthguardError(f"{source} returned a {type(model).__name__}: return a torch.nn.Module")
    return model


def _device(name: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DepthguardError(f"cannot use device '{name}' ({first_line(error)[:80]}): try cpu") from error
