"""What comes once and in order, kept in a temporary file so that it can be read in any order."""

import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from depthguard.data.files import Encoded
from depthguard.data.imageset import ImageSet
from depthguard.errors import DepthguardError
from depthguard.numerics.norms import from_levels

_MOST_BYTES_KEPT = 2**31


class Spool:
    """A list of byte strings. The file is private and has no name, and goes when the list does."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = [0]
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.raw.close)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @property
    def size(self) -> int:
        return self._offsets[-1]

    def __getitem__(self, index: int) -> bytes:
        start, end = self._offsets[index : index + 2]
        with self._lock:
            self._file.seek(start)
            return self._file.read(end - start)

    def append(self, content: bytes) -> None:
        try:
            with self._lock:
                self._file.seek(self._offsets[-1])
                self._file.write(content)
                self._file.flush()
        except OSError as error:
            raise DepthguardError(
                f"cannot keep the images in {tempfile.gettempdir()} ({error.strerror}): "
                "set TMPDIR to a folder with room for them"
            ) from error

        self._offsets.append(self._offsets[-1] + len(content))


class SpooledFiles(Sequence[Encoded | Path]):
    """Image files from inside another file, copied to where each can be had alone."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._entries: list[tuple[str, int | Path]] = []  # a name, and a place in the spool or on disk

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, row: Any) -> Any:
        name, place = self._entries[row]
        return place if isinstance(place, Path) else Encoded(self._spool[place], name)

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self._entries]

    def append(self, image: Encoded | Path) -> None:
        if isinstance(image, Path):
            self._entries.append((str(image), image))
        else:
            self._entries.append((image.name, len(self._spool)))
            self._spool.append(image.content)

    def sort(self) -> None:
        self._entries.sort(key=lambda entry: Path(entry[0]).parts)


def spool_images(sets: Iterable[ImageSet]) -> ImageSet:
    """One set after another, of which one at a time is in memory. Labels are kept if every set has them."""
    spool = Spool()
    shapes = set()
    labels = []
    for images in sets:
        shapes.add(images.shape)
        if len(shapes) > 1:
            raise DepthguardError("the images differ in size: set the model's size")

        for image in images.load():
            spool.append(_to_bytes(image))
        if images.labels is not None:
            labels += images.labels.tolist()

    (shape,) = shapes

    def read(rows: Tensor) -> Tensor:
        return torch.stack([_from_bytes(spool[row], shape) for row in rows.tolist()])

    is_labelled = len(labels) == len(spool)
    return ImageSet(read, torch.arange(len(spool)), shape, torch.tensor(labels) if is_labelled else None)


def _to_bytes(image: Tensor) -> bytes:
    """One byte for each value if that loses nothing, and else four."""
    levels = image.mul(255).round()
    is_8_bit = torch.equal(from_levels(levels), image)

    return (levels.to(torch.uint8) if is_8_bit else image).numpy().tobytes()


def _from_bytes(content: bytes, shape: Sequence[int]) -> Tensor:
    if len(content) == np.prod(shape):
        return from_levels(torch.frombuffer(bytearray(content), dtype=torch.uint8).float()).view(shape)

    return torch.frombuffer(bytearray(content), dtype=torch.float32).view(shape)


class DecodedOnce:
    """Images by row. Each is decoded when it is first asked for, and kept until the file is full."""

    def __init__(self, decode: Callable[[list[int]], Iterable[Tensor]]) -> None:
        self._decode = decode
        self._spool = Spool()
        self._places: dict[int, tuple[int, Sequence[int]]] = {}  # in the spool, with the image's shape
        self._lock = threading.Lock()

    def __call__(self, rows: list[int]) -> list[Tensor]:
        with self._lock:
            missing = [row for row in dict.fromkeys(rows) if row not in self._places]
            fresh = dict(zip(missing, self._decode(missing), strict=True)) if missing else {}

            for row, image in fresh.items():
                if self._spool.size < _MOST_BYTES_KEPT:
                    self._places[row] = (len(self._spool), image.shape)
                    self._spool.append(_to_bytes(image))

        return [fresh[row] if row in fresh else self._kept(row) for row in rows]

    def _kept(self, row: int) -> Tensor:
        place, shape = self._places[row]
        return _from_bytes(self._spool[place], shape)


def decoded_once(images: ImageSet) -> ImageSet:
    """For work that passes over a set of files many times."""
    if not len(images) or images.file(int(images.rows[0])) is None:
        return images

    decoded = DecodedOnce(lambda rows: images.read(torch.tensor(rows)))
    return replace(images, read=lambda rows: torch.stack(decoded(rows.tolist())))
