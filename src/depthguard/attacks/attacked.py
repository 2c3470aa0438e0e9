"""What an attack gives back, and writing it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from depthguard.atomic import replacing
from depthguard.data.arrays import to_uint8
from depthguard.errors import DepthguardError
from depthguard.numerics.noise import image_ids

ARRAYS = ("x", "y", "success", "source")

_FOLDER_NAME = re.compile(r"[^\W\d]([\w ,.'-]{0,80}\w)?")


@dataclass(frozen=True)
class Attacked:
    """One row for each input. ``x`` is uint8 N×H×W×C, or float32 N×C×H×W for float pixels."""

    x: np.ndarray  # as the model gets them
    y: np.ndarray  # the original label
    success: np.ndarray  # the model had the image right, and now has it wrong, as the target if there is one
    source: np.ndarray  # the clean image's identity, which keeps splits honest
    # Of an attack with `upload=`: the file that gives each row of `x`, or None where the model was wrong.
    files: list[bytes | None] | None = field(default=None, repr=False)

    @classmethod
    def of(cls, x: Tensor, y: Tensor, success: Tensor, clean: Tensor, discrete: bool) -> "Attacked":
        pixels = to_uint8(x) if discrete else x.cpu().numpy()
        return cls(pixels, y.cpu().numpy(), success.cpu().numpy(), image_ids(clean).cpu().numpy())

    @classmethod
    def join(cls, parts: list["Attacked"]) -> "Attacked":
        arrays = {key: np.concatenate([part.arrays[key] for part in parts]) for key in ARRAYS}
        if any(part.files is None for part in parts):
            return cls(**arrays, files=None)

        return cls(**arrays, files=[file for part in parts for file in part.files or ()])

    @property
    def arrays(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ARRAYS}

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(path) as file:
            np.savez_compressed(file, **self.arrays)

    def save_files(self, folder: str | os.PathLike[str], classes: Sequence[str] | None = None) -> None:
        """Write each successful file, named by its row, into a folder for its original class."""
        if self.files is None:
            raise DepthguardError("this attack made no files: add upload=png or upload=jpeg to its spec")
        require_empty(Path(folder))

        has_names = classes is not None and _are_folder_names(classes)
        Path(folder).mkdir(mode=0o700, parents=True, exist_ok=True)

        for row in np.flatnonzero(self.success):
            content = self.files[row]
            assert content is not None
            label = classes[self.y[row]] if classes and has_names else str(self.y[row])
            suffix = "png" if content.startswith(b"\x89PNG") else "jpg"

            with replacing(Path(folder, label, f"{row:06}.{suffix}")) as file:
                file.write(content)


def holds_attacks(path: Path) -> bool:
    with np.load(path, allow_pickle=False) as arrays:
        return {"x", "success"} <= set(arrays.files)


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise DepthguardError(f"{folder} is not an empty folder: give a new one for the attacked files")


def _are_folder_names(classes: Sequence[str]) -> bool:
    are_distinct = len({name.casefold() for name in classes}) == len(classes)

    return are_distinct and all(_FOLDER_NAME.fullmatch(name) for name in classes)
