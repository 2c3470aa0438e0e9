"""Weights from a file, without running any code that the file holds."""

import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from depthguard.errors import DepthguardError, first_line
from depthguard.models.locations import file_and_entry
from depthguard.models.model_files import refuse_whole_model

_NESTING_KEYS = ("state_dict", "model_state_dict", "model", "net", "module")
_AVERAGED = re.compile(r"(?:\w*_)?(?:ema|swa|averaged)(?:_\w*)?", re.IGNORECASE)  # such as state_dict_ema
_AVERAGING_STEPS = "n_averaged"  # of torch's AveragedModel
_COUNTER = "num_batches_tracked"  # batch norm's, which older checkpoints lack

_MOST_OBJECTS = 200  # kinds of object beside the weights
_REFUSED = re.compile(r"Unsupported global: GLOBAL (\S+)")


class _Skipped:
    """Takes the place of what a training loop saved beside the weights, so that none of its code runs."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _AsDict:
    """Likewise, for a kind of dict or list, since torch fills no other objects."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


class _AsList:
    def __new__(cls, *arguments: Any) -> Any:
        return []


class SeveralCopies(DepthguardError):
    def __init__(self, message: str, keys: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.keys = keys  # that of the raw weights comes first


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """The state dict in a safetensors or torch file, however a training loop nested or prefixed it.

    The path may end in ``:KEY``, which names an entry of the file.
    """
    file, entry = file_and_entry(str(path))
    path = Path(file)
    if not path.is_file():
        raise DepthguardError(f"the weights file {path} does not exist: name it with --weights")
    refuse_whole_model(path)

    try:
        saved = _load(path)
    except Exception as error:
        raise DepthguardError(
            f"{path} is not a file of plain weights ({_reason(error)}): save model.state_dict()"
        ) from error

    if entry and not (isinstance(saved, Mapping) and entry in saved):
        raise DepthguardError(f"{path} has no entry {entry!r}: check the name in --weights")

    state = _innermost(saved[entry] if entry else saved, path)
    if not isinstance(state, Mapping) or not any(map(torch.is_tensor, state.values())):
        raise DepthguardError(f"{path} holds no state dict: save model.state_dict()")

    tensors = {key: value for key, value in state.items() if isinstance(key, str) and torch.is_tensor(value)}
    return {_bare(key): value for key, value in tensors.items() if key != _AVERAGING_STEPS}


def load_weights(model: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    """Load a checkpoint that fits the model exactly. ``path`` is for the messages."""
    expected = model.state_dict()
    state = _renamed(state, list(expected), path)

    shared = [key for key in state if key in expected]
    keys_by_fault = {
        "missing": [key for key in expected if key not in state and not key.endswith(_COUNTER)],
        "unexpected": [key for key in state if key not in expected],
        "of another shape": [key for key in shared if state[key].shape != expected[key].shape],
    }
    faults = [f"{len(keys)} {fault}, such as {keys[0]}" for fault, keys in keys_by_fault.items() if keys]
    if faults:
        raise DepthguardError(
            f"the weights in {path} do not fit the model ({'; '.join(faults)}): check --model and --weights"
        )

    model.load_state_dict(state, strict=False)


def _load(path: Path) -> Any:
    if path.suffix.lower() == ".safetensors":
        return load_file(path)

    # Torch names one object at a time that it will not make.
    skipped: list[Any] = []
    while True:
        try:
            with torch.serialization.safe_globals(skipped):
                return torch.load(path, map_location="cpu", weights_only=True)
        except UnpicklingError as error:
            refused = _REFUSED.search(str(error))
            if refused is None or len(skipped) == _MOST_OBJECTS:
                raise

            name = refused[1] if "." in refused[1] else f"builtins.{refused[1]}"
            is_a = name.lower().endswith
            skipped.append(
                (_AsDict if is_a("dict") else _AsList if is_a(("list", "deque")) else _Skipped, name)
            )


def _reason(error: Exception) -> str:
    is_code = re.search("GLOBAL|call reduce", str(error))

    return "loading it would run code" if is_code else first_line(error)[:80]


def _innermost(saved: Any, path: Path) -> Any:
    if not isinstance(saved, Mapping):
        return saved

    nested = [key for key in _NESTING_KEYS if isinstance(saved.get(key), Mapping)]
    averaged = [key for key in saved if _AVERAGED.fullmatch(str(key)) and isinstance(saved[key], Mapping)]
    copies = [*nested[:1], *(key for key in averaged if saved[key])]
    if len(copies) > 1:
        raise SeveralCopies(
            f"{path} holds both raw and averaged weights ({', '.join(copies)}): name those that you deploy, "
            f"as in --weights {path}:{copies[1]}",
            copies,
        )

    copies = copies or [key for key, value in saved.items() if _is_state_dict(value)]
    if len(copies) > 1:
        raise DepthguardError(
            f"{path} holds several state dicts ({', '.join(map(str, copies))}): name the model's, "
            f"as in --weights {path}:{copies[0]}"
        )

    return _innermost(saved[copies[0]], path) if copies else saved


def _is_state_dict(value: Any) -> bool:
    """Scores that are kept as tensors have no axes."""
    tensors = list(value.values()) if isinstance(value, Mapping) else []

    return all(map(torch.is_tensor, tensors)) and any(tensor.ndim for tensor in tensors)


def _renamed(state: Mapping[str, Tensor], expected: list[str], path: Path) -> Mapping[str, Tensor]:
    """Under the model's own names, if the file has them behind a prefix such as Lightning's ``model.``."""
    own_names = {_bare(key): key for key in expected}
    prefix = _find_prefix(state, list(own_names), path)

    renamed = {}
    for key, value in state.items():
        if key.startswith(prefix):
            name = key.removeprefix(prefix)
            renamed[own_names.get(name, name)] = value

    return renamed


def _find_prefix(state: Mapping[str, Tensor], names: list[str], path: Path) -> str:
    """What stands before all of these names in the file. It may be nothing."""
    if not names or names[0] in state:
        return ""

    candidates = [key.removesuffix(names[0]) for key in state if key.endswith(f".{names[0]}")]
    needed = [name for name in names if not name.endswith(_COUNTER)]
    prefixes = []
    for candidate in candidates:
        if all(candidate + name in state for name in needed):
            prefixes.append(candidate)

    if len(prefixes) > 1:
        raise DepthguardError(
            f"{path} holds several copies of the model ({', '.join(prefixes)}): save the state dict of one"
        )

    return prefixes[0] if prefixes else ""


def _bare(key: str) -> str:
    """Without the levels that DataParallel and torch.compile add, around the model or a part of it."""
    return re.sub(r"\b(module|_orig_mod)\.", "", key)
