"""``.npz`` and ``.npy`` files."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

import numpy as np

from depthguard.errors import DepthguardError, first_line

SUFFIXES = frozenset({".npz", ".npy"})

_DAMAGE = (OSError, ValueError, EOFError, KeyError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)


def read_archive(path: Path) -> dict[str, np.ndarray]:
    """The images as ``x``, with whichever of ``y``, ``success`` and ``source`` the file holds."""
    with reading(path), path.open("rb") as file:
        if file.peek(2)[:2] != b"PK":
            return {"x": np.lib.format.open_memmap(path, "r")}
        with np.load(file, allow_pickle=False) as loaded:
            require_images(path, loaded.files)
            return {key: loaded[key] for key in ("x", "y", "success", "source") if key in loaded}


def require_images(path: Path, held: Sequence[str]) -> None:
    if "x" not in held:
        raise DepthguardError(
            f"{path} has no array 'x' (it holds: {', '.join(held)}): save it as np.savez(x=..., y=...)"
        )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the many errors of a damaged file into one of ours."""
    try:
        yield
    except DepthguardError:
        raise
    except _DAMAGE as error:
        raise DepthguardError(
            f"cannot read {path} as a NumPy file ({first_line(error)}): copy or save it again"
        ) from error
