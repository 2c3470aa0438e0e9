"""The paths of a scan as items, one for each row that it will write."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from depthguard.data import archives, parquet
from depthguard.data.arrays import check_layout
from depthguard.data.batch import Input
from depthguard.data.files import MAX_BYTES, Encoded
from depthguard.data.finding import iter_files, open_stack
from depthguard.data.folders import Strays, holds_picture
from depthguard.errors import DepthguardError
from depthguard.models.preprocessing import Preprocessing
from depthguard.scan.clients import is_table, read_clients

# One input, which can be sent to another process: an absolute path, a file's bytes or a row of an array.
Item = tuple[Path | Encoded | np.ndarray | None, Input]


@dataclass(frozen=True)
class _Listing:
    """What one path holds."""

    count: int
    items: Callable[[], Iterator[Item]]


@dataclass(frozen=True)
class Inputs:
    """The items under some paths. They are already counted, and are listed afresh by each iteration."""

    listings: list[_Listing]
    strays: Strays

    def __len__(self) -> int:
        return sum(listing.count for listing in self.listings)

    def __iter__(self) -> Iterator[Item]:
        for listing in self.listings:
            yield from listing.items()


def list_inputs(
    paths: Iterable[str | os.PathLike[str]], preprocessing: Preprocessing, client_column: str | None = None
) -> Inputs:
    """A path that cannot be opened gives one item with the error, unless that goes for every path."""
    strays = Strays()
    listings = []
    errors = []
    for path in map(Path, paths):
        try:
            listing = _list_path(path, preprocessing, strays)
        except DepthguardError as error:
            errors.append(error)
            listings.append(_Listing(1, partial(_failed_item, path, error)))
            continue

        if client_column is not None and is_table(path):
            next(read_clients(path, client_column))  # a missing column is refused before any row is written
            listing = _Listing(listing.count, partial(_with_clients, listing, path, client_column))
        listings.append(listing)

    if not listings:
        raise DepthguardError("there are no images to scan: give at least one")
    if len(errors) == len(listings):
        raise errors[0]

    return Inputs(listings, strays)


def _list_path(path: Path, preprocessing: Preprocessing, strays: Strays) -> _Listing:
    if holds_picture(path):
        return _Listing(1, partial(_file_items, path))

    listing = _list_rows(path, preprocessing)
    if listing is None and archives.is_archive(path):
        count = sum(1 for _ in archives.iter_images(path, strays))
        listing = _Listing(count, partial(_archive_items, path))
    if listing is None:
        count = sum(1 for _ in iter_files(path, strays))
        listing = _Listing(count, partial(_file_items, path))

    if not listing.count:
        passed_over = f"; {strays}" if strays.count else ""
        raise DepthguardError(f"there are no images in {path}{passed_over}: give image files or NumPy arrays")

    return listing


def _list_rows(path: Path, preprocessing: Preprocessing) -> _Listing | None:
    """A file that holds many images. None for any other path."""
    if parquet.is_parquet(path):
        count = parquet.count_rows(path)
        return _Listing(count, partial(_row_items, path, partial(_parquet_images, path), count))

    stack = open_stack(path)
    if stack is None:
        return None

    try:
        check_layout(stack.shape, stack.dtype, preprocessing)
    except DepthguardError as error:
        raise DepthguardError(f"{path}: {error}") from error

    return _Listing(len(stack), partial(_row_items, path, stack.rows, len(stack)))


def _with_clients(listing: _Listing, table: Path, column: str) -> Iterator[Item]:
    clients = read_clients(table, column)
    for image, one in listing.items():
        yield image, one if one.error is not None else replace(one, client=next(clients))


def _parquet_images(path: Path) -> Iterator[Encoded | Path]:
    return (image for image, _ in parquet.iter_rows(path))


def _file_items(path: Path) -> Iterator[Item]:
    for file in iter_files(path, Strays()):
        yield _item(file, file)


def _archive_items(path: Path) -> Iterator[Item]:
    for image in archives.iter_images(path, Strays()):
        yield _item(image.name, image)


def _row_items(
    path: Path, rows: Callable[[], Iterator[np.ndarray | Encoded | Path]], count: int
) -> Iterator[Item]:
    """If the file breaks midway, each row that is left gets the error."""
    n_read = 0
    try:
        for image in rows():
            yield _item(f"{path}[{n_read}]", image)
            n_read += 1
    except DepthguardError as error:
        for row in range(n_read, count):
            yield from _failed_item(f"{path}[{row}]", error)


def _failed_item(name: object, error: DepthguardError) -> Iterator[Item]:
    yield None, Input(0, _printable(name), _printable(error))


def _item(name: object, image: Path | Encoded | np.ndarray) -> Item:
    """A file that cannot be hashed cannot be decoded either, and gets its error then."""
    digest = hashlib.sha256()
    if isinstance(image, Path):
        image = image.absolute()
        with suppress(OSError, ValueError):
            if image.is_file() and image.stat().st_size <= MAX_BYTES:
                with image.open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256")
    else:
        digest.update(image.content if isinstance(image, Encoded) else image.tobytes())

    return image, Input(name=_printable(name), sha256=digest.hexdigest())


def _printable(value: object) -> str:
    """Text that UTF-8 can hold. A file name may be any bytes."""
    return str(value).encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
