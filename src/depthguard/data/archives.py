"""``.npz`` and ``.npy`` files."""

import zipfile
from pathlib import Path

import numpy as np

from depthguard.errors import DepthguardError, first_line

SUFFIXES = frozenset({".npz", ".npy"})


def read_archive(path: Path) -> dict[str, np.ndarray]:
    """The images as ``x``, with whichever of ``y``, ``success`` and ``source`` the file holds."""
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"x": loaded}
        with loaded:
            arrays = {key: loaded[key] for key in ("x", "y", "success", "source") if key in loaded}
            held = ", ".join(loaded.files)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise DepthguardError(f"cannot read {path} as a NumPy file: {first_line(error)}") from error
    if "x" not in arrays:
        raise DepthguardError(
            f"{path} has no array 'x' (it holds: {held}): save it as np.savez(x=..., y=...)"
        )
    return arrays
