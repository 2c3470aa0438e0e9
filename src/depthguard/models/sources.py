"""``--model SOURCE`` to a Classifier."""

import os
import runpy
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from depthguard import specs
from depthguard.errors import DepthguardError, first_line
from depthguard.models.checkpoints import load_weights, read_checkpoint
from depthguard.models.classifier import Classifier, Source
from depthguard.models.zoo import ZOO

_FORMS = "path/to/file.py:factory, package.module:factory, zoo:NAME, timm:NAME or hf:NAME"


def runs_user_code(source: str) -> bool:
    """Such a source is imported only when the caller names it, never because a guard file does."""
    return source.partition(":")[0] not in ("zoo", "timm", "hf")


def load_classifier(
    source: str,
    weights: str | os.PathLike[str] | None = None,
    *,
    mean: Any = None,
    std: Any = None,
    size: int | None = None,
    device: str | torch.device = "cpu",
) -> Classifier:
    """Build the model that ``source`` names, as the command line's ``--model`` does."""
    target = _device(device)
    path = None if weights is None else Path(weights).resolve()
    state = None if path is None else read_checkpoint(path)
    # Building a model draws its initial weights, which must not move the caller's random stream.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        if source.startswith("zoo:"):
            entry = specs.lookup(source.removeprefix("zoo:").lower().replace("-", ""), ZOO, "zoo model")
            if state is None:
                raise DepthguardError(f"{source} is only an architecture: give its weights with --weights")
            classifier = Classifier(entry.build(state), mean, std, size=size)
            sides = classifier.preprocessing.size or entry.shape[1:]
            classifier.preprocessing = replace(classifier.preprocessing, channels=entry.shape[0], size=sides)
        else:
            classifier = Classifier(_call_factory(source), mean, std, size=size)
        if path is not None and state is not None:
            load_weights(classifier.model, state, path)
        classifier.model.to(target).eval().requires_grad_(False)
    classifier.source = Source(source, str(path) if path else None)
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
