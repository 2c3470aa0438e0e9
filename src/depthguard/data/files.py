"""Image files, and folders of them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from depthguard.data.resizing import fit_picture
from depthguard.errors import DepthguardError, first_line
from depthguard.models.preprocessing import Preprocessing

SUFFIXES = frozenset({".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm"})


def read_image(path: Path, preprocessing: Preprocessing) -> Tensor:
    """One file as the C×H×W pixels that the model will see."""
    try:
        with Image.open(path) as opened:
            picture = ImageOps.exif_transpose(opened).convert("L" if preprocessing.channels == 1 else "RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise DepthguardError(f"cannot read {path} as an image: {first_line(error)}") from error
    pixels = np.atleast_3d(np.array(fit_picture(picture, preprocessing)))
    return torch.from_numpy(pixels).permute(2, 0, 1) / 255


def list_folder(folder: Path, classes: Sequence[str] | None) -> tuple[list[Path], Tensor | None]:
    """The images under a folder, and their labels if it has one subfolder for each class."""
    paths = sorted(p for p in folder.rglob("*") if p.suffix.lower() in SUFFIXES and p.is_file())
    if all(path.parent == folder for path in paths):
        return paths, None
    names = [path.relative_to(folder).parts[0] for path in paths]
    index = {name: i for i, name in enumerate(classes or ())}
    for name in names:
        if name not in index and not name.isdecimal():
            raise DepthguardError(f"the folder {name!r} names no class: use class indices or class names")
    return paths, torch.tensor([index[name] if name in index else int(name) for name in names])
