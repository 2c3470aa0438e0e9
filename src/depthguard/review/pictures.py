"""Finding the images behind verdicts, and making thumbnails that a page can embed."""

import base64
import hashlib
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

from depthguard.atomic import replacing
from depthguard.data.archives import is_archive, iter_images
from depthguard.data.arrays import to_uint8
from depthguard.data.files import read_readings
from depthguard.data.finding import open_stack
from depthguard.data.folders import Strays
from depthguard.data.log_files import image_path
from depthguard.data.reading import read_one
from depthguard.errors import DepthguardError
from depthguard.models.preprocessing import Preprocessing
from depthguard.review.sources import Placed

_LARGEST_SIDE = 128
_ROW_OF_AN_ARRAY = re.compile(r"(.+)\[(\d+)\]", re.DOTALL)
_PLAIN_PATH = re.compile(r'[^\x00-\x1f\\"\ud800-\udfff]*\S')  # one that a table gives back as it is

Found = tuple[str, Path | None]  # a thumbnail, and the file that a mark names


def is_kept(folder: Path, entry: Placed) -> bool:
    return logged_pixels(folder, str(entry.sha256)) is not None


def logged_pixels(folder: Path, digest: str) -> Path | None:
    return next(
        filter(Path.exists, (image_path(folder, digest, suffix) for suffix in (".png", ".npy"))), None
    )


def write_copy(copies: Path, content: bytes, suffix: str) -> Path:
    """It is named by its content, so a later review leaves earlier marks true."""
    copies.mkdir(mode=0o700, exist_ok=True)

    path = copies / f"{hashlib.sha256(content).hexdigest()}{suffix}"
    if not path.exists():
        with replacing(path) as file:
            file.write(content)

    return path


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


def scanned_pictures(scan: Path, entries: Sequence[Placed], copies: Path) -> dict[str, Found]:
    """By the input's name, for those that can still be read."""
    found: dict[str, Found] = {}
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
            path = _located(name, scan).resolve()
            thumbnail = _sheet(read_readings(path, Preprocessing()))
            is_plain = _PLAIN_PATH.fullmatch(path.as_posix())
            found[name] = thumbnail, path if is_plain else write_copy(copies, path.read_bytes(), ".image")

    for name, rows in rows_by_array.items():
        with suppress(ValueError, OSError):
            for row, pixels in _rows(_located(name, scan), rows):
                np.save(saved := io.BytesIO(), pixels[None])
                thumbnail = _thumbnail(read_one(pixels, Preprocessing()))
                found[f"{name}[{row}]"] = thumbnail, write_copy(copies, saved.getvalue(), ".npy")

    for name, wanted in names_by_archive.items():
        with suppress(ValueError, OSError):
            found |= _archived_pictures(name, _located(name, scan), wanted, copies)

    return found


def _archived_pictures(name: str, archive: Path, wanted: set[str], copies: Path) -> dict[str, Found]:
    """An archive may hold several files of one name, and no one mark suits those."""
    members = defaultdict(list)
    for image in iter_images(archive, Strays()):
        if (as_scanned := name + image.name.removeprefix(str(archive))) in wanted:
            members[as_scanned].append(image)

    found: dict[str, Found] = {}
    for as_scanned, images in members.items():
        thumbnail = _sheet(chain(*(read_readings(image, Preprocessing()) for image in images)))
        found[as_scanned] = thumbnail, None if images[1:] else write_copy(copies, images[0].content, ".image")

    return found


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
