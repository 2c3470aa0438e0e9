"""Weights from a file, without running any code that the file holds."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from depthguard.errors import DepthguardError, first_line

_NESTS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPERS = ("module.", "_orig_mod.")


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """The state dict in a safetensors or torch file, however a training loop nested or prefixed it."""
    if not path.is_file():
        raise DepthguardError(f"the weights file {path} does not exist: name it with --weights")
    try:
        safe = path.suffix.lower() == ".safetensors"
        state = load_file(path) if safe else torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise DepthguardError(
            f"{path} is not a file of plain weights ({first_line(error)[:80]}): save model.state_dict()"
        ) from error
    while isinstance(state, Mapping) and (nest := [k for k in _NESTS if isinstance(state.get(k), Mapping)]):
        state = state[nest[0]]
    if not isinstance(state, Mapping) or not any(map(torch.is_tensor, state.values())):
        raise DepthguardError(f"{path} holds no state dict: save model.state_dict()")
    tensors = {key: value for key, value in state.items() if torch.is_tensor(value)}
    while shared := [p for p in _WRAPPERS if all(key.startswith(p) for key in tensors)]:
        tensors = {key.removeprefix(shared[0]): value for key, value in tensors.items()}
    return tensors


def load_weights(model: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    expected = model.state_dict()
    missing = [key for key in expected if key not in state and not key.endswith("num_batches_tracked")]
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
