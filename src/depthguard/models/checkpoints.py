"""Weights from a file, without running any code that the file holds."""

import argparse
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from depthguard.errors import DepthguardError, first_line

_NESTS = ("state_dict", "model_state_dict", "model", "net")
_COUNTER = "num_batches_tracked"  # batch norm's, which older checkpoints lack


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """The state dict in a safetensors or torch file, however a training loop nested or prefixed it."""
    if not path.is_file():
        raise DepthguardError(f"the weights file {path} does not exist: name it with --weights")
    try:
        if path.suffix.lower() == ".safetensors":
            state: Any = load_file(path)
        else:
            with torch.serialization.safe_globals([argparse.Namespace]):  # training loops save their options
                state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise DepthguardError(
            f"{path} is not a file of plain weights ({first_line(error)[:80]}): save model.state_dict()"
        ) from error
    while isinstance(state, Mapping) and (nest := [k for k in _NESTS if isinstance(state.get(k), Mapping)]):
        state = state[nest[0]]
    if not isinstance(state, Mapping) or not any(map(torch.is_tensor, state.values())):
        raise DepthguardError(f"{path} holds no state dict: save model.state_dict()")
    return {_bare(key): value for key, value in state.items() if torch.is_tensor(value)}


def load_weights(model: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    expected = model.state_dict()
    state = _renamed(state, list(expected), path)
    missing = [key for key in expected if key not in state and not key.endswith(_COUNTER)]
    faults = {
        "missing": missing,
        "unexpected": [key for key in state if key not in expected],
        "of another shape": [k for k in state if k in expected and state[k].shape != expected[k].shape],
    }
    if found := [f"{len(keys)} {fault}, such as {keys[0]}" for fault, keys in faults.items() if keys]:
        raise DepthguardError(
            f"the weights in {path} do not fit the model ({'; '.join(found)}): check --model and --weights"
        )
    model.load_state_dict(state, strict=False)


def _renamed(state: Mapping[str, Tensor], expected: list[str], path: Path) -> Mapping[str, Tensor]:
    """Under the model's own names, if the file has them behind a prefix such as Lightning's ``model.``."""
    names = {_bare(key): key for key in expected}
    first = next(iter(names), "")
    needed = [key for key in names if not key.endswith(_COUNTER)]
    candidates = (
        key.removesuffix(first) for key in state if key.endswith(f".{first}") and first not in state
    )
    prefixes = [prefix for prefix in candidates if all(prefix + key in state for key in needed)]
    if len(prefixes) > 1:
        raise DepthguardError(
            f"{path} holds several copies of the model ({', '.join(prefixes)}): save the state dict of one"
        )
    prefix = prefixes[0] if prefixes else ""
    inside = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    return {names.get(key, key): value for key, value in inside.items()}


def _bare(key: str) -> str:
    """Without the levels that DataParallel and torch.compile add, around the model or a part of it."""
    return re.sub(r"\b(module|_orig_mod)\.", "", key)
