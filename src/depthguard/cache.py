"""Finished work, kept in a folder so that a killed run resumes.

An entry is named by a digest of all that decides it, depthguard's source included, so a change finds no
entry. One that is damaged, or whose model now behaves otherwise, is made again.
"""

import hashlib
import inspect
import sys
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import torch
from filelock import FileLock
from torch import Tensor

from depthguard.container import Container
from depthguard.errors import DepthguardError

Work = dict[str, Any]  # tensors, which come back on the CPU, and JSON values

_ENTRY = Container("depthguard-cache", 1, "cache entry", "delete it")
_OUTPUTS = "@outputs"
_PACKAGE = Path(__file__).parent


@dataclass(frozen=True)
class Cache:
    """With no ``folder``, nothing is kept."""

    folder: Path | None
    key: str = ""
    # A model's outputs on a few images. Its weights belong in the key, but an edit to its code shows here.
    outputs: Tensor | None = None

    def keyed(self, *parts: Any, outputs: Tensor | None = None) -> Self:
        """The same folder, for work that these decide too."""
        return replace(
            self, key=digest([self.key, parts]), outputs=self.outputs if outputs is None else outputs
        )

    def remember(self, name: str, make: Callable[[], Work]) -> Work:
        """A process waits for what another is making."""
        if self.folder is None:
            return make()

        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(self._path(name).with_suffix(".lock")):
            work = self.read(name)
            if work is None:
                work = make()
                self.write(name, work)

        return work

    def read(self, name: str) -> Work | None:
        if self.folder is None:
            return None

        try:
            _, values, tensors = _ENTRY.read(self._path(name))
        except DepthguardError:
            return None

        return values | tensors if _are_alike(tensors.pop(_OUTPUTS, None), self.outputs) else None

    def write(self, name: str, work: Work) -> None:
        if self.folder is None:
            return

        whole = work if self.outputs is None else work | {_OUTPUTS: self.outputs}
        tensors = {key: value for key, value in whole.items() if isinstance(value, Tensor)}
        values = {key: value for key, value in whole.items() if key not in tensors}

        _ENTRY.write(self._path(name), values, tensors)

    def _path(self, name: str) -> Path:
        assert self.folder is not None
        return self.folder / f"{name}-{digest([self.key, source_digest(_PACKAGE)])}.safetensors"


def digest(value: Any) -> str:
    """Of tensors and values with a full ``repr``, and of lists, dicts and dataclasses of these."""
    if isinstance(value, Tensor):
        content = repr(value.shape).encode() + value.detach().cpu().numpy().tobytes()
    elif is_dataclass(value):
        return digest([type(value).__name__, *(getattr(value, field.name) for field in fields(value))])
    elif isinstance(value, Mapping):
        return digest(list(value.items()))
    elif isinstance(value, list | tuple):
        content = " ".join(map(digest, value)).encode()
    else:
        content = repr(value).encode()

    return hashlib.sha256(content).hexdigest()[:32]


@cache
def source_digest(*folders: Path | str) -> str:
    return digest([file.read_bytes() for folder in folders for file in sorted(Path(folder).rglob("*.py"))])


def plugin_digest(code: Any) -> str:
    """Of the package or module that defines a function or a class."""
    while isinstance(code, partial):
        code = code.func

    module = sys.modules.get((getattr(code, "__module__", None) or "").partition(".")[0])
    if hasattr(module, "__path__"):
        return source_digest(*module.__path__)  # type: ignore[union-attr]

    try:
        return digest(inspect.getsource(module))  # type: ignore[arg-type]
    except (OSError, TypeError):
        # Code that was typed at a prompt has no source to compare, so its results are never served again.
        return uuid.uuid4().hex


def _are_alike(stored: Tensor | None, fresh: Tensor | None) -> bool:
    if stored is None or fresh is None:
        return stored is fresh

    return stored.shape == fresh.shape and torch.allclose(stored, fresh.cpu(), rtol=1e-3, atol=1e-3)
