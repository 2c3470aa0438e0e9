"""Finding the images behind verdicts, and keeping copies of them beside the page."""

import base64
import hashlib
import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from depthguard.atomic import replacing
from depthguard.data import log_files
from depthguard.data.archives import is_archive, iter_images
from depthguard.data.arrays import to_uint8
from depthguard.data.decoders.pillow import open_picture
from depthguard.data.files import Encoded, read_readings
from depthguard.data.finding import open_stack
from depthguard.data.folders import Strays
from depthguard.data.reading import read_one
from depthguard.models.preprocessing import Preprocessing
from depthguard.review.sources import Placed

_THUMBNAIL_SIDE = 128
_ROW_OF_AN_ARRAY = re.compile(r"(.+)\[(\d+)\]", re.DOTALL)
_IN_A_BROWSER = {"JPEG": ".jpg", "MPO": ".jpg", "PNG": ".png", "WEBP": ".webp", "GIF": ".gif"}
_ARRAY = b"\x93NUMPY"


@dataclass(frozen=True)
class Pictures:
    """Files are named within the folder of copies, by their content. So a mark never changes its image."""

    thumbnail: str  # a URI
    file: str | None = None  # what a mark names
    original: str | None = None  # at its own size, in a format that a browser shows
    seen: str | None = None  # by the model
    signals: dict[str, float] = field(default_factory=dict)


def logged_pixels(folder: Path, entry: Placed) -> Path | None:
    paths = (log_files.image_path(folder, str(entry.sha256), suffix) for suffix in (".png", ".npy"))

    return next(filter(Path.exists, paths), None)


def logged_pictures(folder: Path, entries: Iterable[Placed], copies: Path) -> dict[object, Pictures]:
    """By identity, for those that the log still keeps. A running service may remove one at any time."""
    uploads = log_files.uploads(folder)

    found: dict[object, Pictures] = {}
    for entry in entries:
        if pixels := logged_pixels(folder, entry):
            with suppress(ValueError, OSError, EOFError):
                seen = pixels.read_bytes()
                upload = uploads.get(str(entry.sha256))

                seen_file, seen_shown = _copy(seen, copies)
                file, original = _copy(upload.read_bytes(), copies) if upload else (seen_file, None)

                signals = _logged_signals(pixels.with_suffix(".json"))
                found[entry.identity] = Pictures(_sheet(_readings(seen)), file, original, seen_shown, signals)

    return found


def _logged_signals(path: Path) -> dict[str, float]:
    with suppress(OSError, ValueError, TypeError, LookupError, AttributeError):
        signals = json.loads(path.read_bytes())["signals"]
        return {name: float(value) for name, value in signals.items() if value is not None}

    return {}


def scanned_pictures(scan: Path, entries: Sequence[Placed], copies: Path) -> dict[object, Pictures]:
    """By identity, for those that can still be read."""
    contents: defaultdict[str, list[bytes]] = defaultdict(list)
    names_by_holder: defaultdict[str, set[str]] = defaultdict(set)
    for name in {entry.input or "" for entry in entries}:
        names_by_holder[_holder(name, scan)].add(name)

    found: dict[object, Pictures] = {}
    for holder, names in names_by_holder.items():
        contents.clear()
        with suppress(ValueError, OSError):
            for name, content in _files_in(holder, _located(holder, scan), names):
                contents[name].append(content)

        for entry in entries:
            if files := contents.get(entry.input or ""):
                with suppress(ValueError):
                    thumbnail = _sheet(chain(*map(_readings, files)))

                    # An archive may hold several files of one name, and no one mark suits those.
                    file, original = (None, None) if files[1:] else _copy(files[0], copies)
                    found[entry.identity] = Pictures(thumbnail, file, original, signals=entry.signals)

    return found


def _holder(name: str, scan: Path) -> str:
    """The array or the archive that an input lies in, or else the input itself."""
    if in_array := _ROW_OF_AN_ARRAY.fullmatch(name):
        return in_array[1]

    return next((str(path) for path in Path(name).parents if is_archive(_located(str(path), scan))), name)


def _files_in(holder: str, path: Path, names: set[str]) -> Iterator[tuple[str, bytes]]:
    if holder in names:
        yield holder, path.read_bytes() if path.is_file() else b""
    elif is_archive(path):
        for image in iter_images(path, Strays()):
            if (name := holder + image.name.removeprefix(str(path))) in names:
                yield name, image.content
    elif stack := open_stack(path):
        last = max(int(name[len(holder) + 1 : -1]) for name in names)
        for row, pixels in enumerate(islice(stack.rows(), last + 1)):
            if (name := f"{holder}[{row}]") in names:
                np.save(file := io.BytesIO(), pixels[None])
                yield name, file.getvalue()


def _located(name: str, scan: Path) -> Path:
    """A relative name is from where the scan ran, which is most likely here, or beside its output."""
    return Path(name) if Path(name).exists() else scan.parent / name


def _copy(content: bytes, copies: Path) -> tuple[str, str]:
    """The names of the copy, and of a file that shows it in a browser. Mostly they are the same."""
    suffix = ".npy" if content.startswith(_ARRAY) else ".image"
    with suppress(Exception):  # Pillow raises many kinds of error on other formats
        suffix = _IN_A_BROWSER[str(open_picture(io.BytesIO(content)).format)]

    name = _written(content, suffix, copies)
    if suffix in _IN_A_BROWSER.values():
        return name, name

    return name, _written(_png(_picture(next(_readings(content)))), ".png", copies)


def _written(content: bytes, suffix: str, copies: Path) -> str:
    path = copies / f"{hashlib.sha256(content).hexdigest()}{suffix}"
    if not path.exists():
        with replacing(path) as file:
            file.write(content)

    return path.name


def _readings(content: bytes) -> Iterator[Tensor]:
    if not content.startswith(_ARRAY):
        return read_readings(Encoded(content), Preprocessing())

    # Channels are the axis that is short.
    pixels = np.load(io.BytesIO(content))[0]
    return iter([read_one(pixels, Preprocessing(channels=min(pixels.shape) if pixels.ndim == 3 else 1))])


def _sheet(readings: Iterable[Tensor]) -> str:
    """All of them, side by side: a scan's row does not say which one was flagged."""
    pictures = []
    for reading in readings:
        pictures.append(_picture(reading))
        # Averaging would wipe out a perturbation.
        pictures[-1].thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.NEAREST)

    columns = math.ceil(math.sqrt(len(pictures)))
    width, height = np.max([picture.size for picture in pictures], 0).tolist()

    sheet = Image.new(pictures[0].mode, (columns * width, math.ceil(len(pictures) / columns) * height))
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (index % columns * width, index // columns * height))

    return "data:image/png;base64," + base64.b64encode(_png(sheet)).decode()


def _picture(image: Tensor) -> Image.Image:
    pixels = to_uint8(image[None])[0]

    return Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])


def _png(picture: Image.Image) -> bytes:
    picture.save(file := io.BytesIO(), "PNG")

    return file.getvalue()
