"""Finding the images behind verdicts, and making thumbnails that a page can embed."""

import base64
import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from depthguard.data.archives import is_archive, iter_images
from depthguard.data.arrays import to_uint8
from depthguard.data.files import read_readings
from depthguard.data.finding import open_stack
from depthguard.data.folders import Strays
from depthguard.data.reading import read_one
from depthguard.errors import DepthguardError
from depthguard.models.preprocessing import Preprocessing
from depthguard.review.sources import Placed
from depthguard.serving.log_files import image_path

_LARGEST_SIDE = 128
_ROW_OF_AN_ARRAY = re.compile(r"(.+)\[(\d+)\]", re.DOTALL)


def is_kept(folder: Path, entry: Placed) -> bool:
    return any(image_path(folder, str(entry.sha256), suffix).exists() for suffix in (".png", ".npy"))


def logged_thumbnail(folder: Path, digest: str) -> str | None:
    with suppress(DepthguardError):
        return _thumbnail(read_one(image_path(folder, digest, ".png"), Preprocessing()))

    with suppress(OSError, ValueError, EOFError):
        pixels = np.load(image_path(folder, digest, ".npy"))[0]
        return _thumbnail(read_one(pixels, Preprocessing(channels=len(pixels))))

    return None


def logged_signals(folder: Path, digest: str) -> dict[str, float]:
    with suppress(OSError, ValueError, TypeError, LookupError, AttributeError):
        signals = json.loads(image_path(folder, digest, ".json").read_bytes())["signals"]
        return {name: float(value) for name, value in signals.items() if value is not None}

    return {}


def scanned_thumbnails(scan: Path, entries: Sequence[Placed]) -> dict[str, str]:
    """By the input's name, for those that can still be read."""
    thumbnails = {}
    rows_by_array: defaultdict[str, set[int]] = defaultdict(set)
    names_by_archive: defaultdict[str, set[str]] = defaultdict(set)

    for entry in entries:
        name = entry.input or ""
        in_array = _ROW_OF_AN_ARRAY.fullmatch(name)
        if in_array:
            rows_by_array[in_array[1]].add(int(in_array[2]))
            continue

        archive = next((path for path in Path(name).parents if is_archive(_located(str(path), scan))), None)
        if archive is not None:
            names_by_archive[str(archive)].add(name)
            continue

        with suppress(ValueError, OSError):
            thumbnails[name] = _sheet(read_readings(_located(name, scan), Preprocessing()))

    for name, rows in rows_by_array.items():
        with suppress(ValueError, OSError):
            for row, pixels in _rows(_located(name, scan), rows):
                thumbnails[f"{name}[{row}]"] = _thumbnail(read_one(pixels, Preprocessing()))

    for name, wanted in names_by_archive.items():
        with suppress(ValueError, OSError):
            thumbnails |= _archived_thumbnails(name, _located(name, scan), wanted)

    return thumbnails


def _archived_thumbnails(name: str, archive: Path, wanted: set[str]) -> dict[str, str]:
    """An archive may hold several files of one name."""
    files = defaultdict(list)
    for image in iter_images(archive, Strays()):
        if (as_scanned := name + image.name.removeprefix(str(archive))) in wanted:
            files[as_scanned].append(read_readings(image, Preprocessing()))

    return {as_scanned: _sheet(chain(*readings)) for as_scanned, readings in files.items()}


def _located(name: str, scan: Path) -> Path:
    """A relative name is from where the scan ran, which is most likely here, or beside its output."""
    return Path(name) if Path(name).exists() else scan.parent / name


def _rows(path: Path, wanted: set[int]) -> Iterator[tuple[int, np.ndarray]]:
    stack = open_stack(path)
    if stack is None:
        return

    for row, pixels in enumerate(islice(stack.rows(), max(wanted) + 1)):
        if row in wanted:
            yield row, pixels


def _thumbnail(image: Tensor) -> str:
    return _sheet([image])


def _sheet(readings: Iterable[Tensor]) -> str:
    """All of them, side by side: a scan's row does not say which one was flagged."""
    pictures = [_small_picture(reading) for reading in readings]
    columns = math.ceil(math.sqrt(len(pictures)))
    width, height = np.max([picture.size for picture in pictures], 0).tolist()

    sheet = Image.new(pictures[0].mode, (columns * width, math.ceil(len(pictures) / columns) * height))
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (index % columns * width, index // columns * height))

    file = io.BytesIO()
    sheet.save(file, "PNG")

    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def _small_picture(image: Tensor) -> Image.Image:
    pixels = to_uint8(image[None])[0]
    picture = Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])
    # Averaging would wipe out a perturbation.
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE), Image.Resampling.NEAREST)

    return picture
