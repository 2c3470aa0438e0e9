"""``.npz`` and ``.npy`` files, read whole or from first to last."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from depthguard.data.files import MAX_PIXELS
from depthguard.data.parts import Stack
from depthguard.errors import DepthguardError, first_line

SUFFIXES = frozenset({".npz", ".npy"})

_DAMAGE = (OSError, ValueError, EOFError, KeyError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The images as ``x``, with whichever of ``y``, ``success`` and ``source`` the file holds."""
    with _opened(path) as file:
        if not _is_zip(file):
            return {"x": npy.open_memmap(path, "r")}

        with np.load(file, allow_pickle=False) as arrays:
            _require_images(path, arrays.files)
            return {key: arrays[key] for key in ("x", "y", "success", "source") if key in arrays}


def stream_arrays(path: Path) -> Stack:
    """The images alone, without holding them all."""
    with _npy_stream(path) as (file, length):
        major_version, _ = npy.read_magic(file)
        read_header = npy.read_array_header_1_0 if major_version == 1 else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
        header_length = file.tell()

        if dtype.hasobject:
            raise ValueError("it holds Python objects, which are never loaded")
        if length < header_length + math.prod(shape) * dtype.itemsize:
            raise ValueError("it is truncated")

    if math.prod(shape[1:]) > 4 * MAX_PIXELS:
        raise DepthguardError(
            f"the images in {path} are over the limit of {MAX_PIXELS:,} pixels: resize them"
        )

    def chunks(size: int) -> Iterator[np.ndarray]:
        if fortran_order:  # it spreads each image over the whole file
            yield from Stack.of(read_arrays(path)["x"]).chunks(size)
            return

        with _npy_stream(path) as (file, _):
            file.read(header_length)
            for start in range(0, shape[0], size):
                chunk_shape = (min(size, shape[0] - start), *shape[1:])
                content = file.read(math.prod(chunk_shape) * dtype.itemsize)
                yield np.frombuffer(content, dtype).reshape(chunk_shape)

    return Stack(shape, dtype, chunks)


@contextmanager
def _npy_stream(path: Path) -> Iterator[tuple[IO[bytes], int]]:
    """The ``.npy`` stream that holds the images, and its length."""
    with _opened(path) as file:
        if not _is_zip(file):
            yield file, path.stat().st_size
            return

        with zipfile.ZipFile(file) as archive:
            _require_images(path, [name.removesuffix(".npy") for name in archive.namelist()])
            with archive.open("x.npy") as member:
                yield member, archive.getinfo("x.npy").file_size


@contextmanager
def _opened(path: Path) -> Iterator[BufferedReader]:
    """Open a file, and turn the many errors of a damaged one into one of ours."""
    try:
        with path.open("rb") as file:
            yield file
    except DepthguardError:
        raise
    except _DAMAGE as error:
        raise DepthguardError(
            f"cannot read {path} as a NumPy file ({first_line(error)}): copy or save it again"
        ) from error


def _is_zip(file: BufferedReader) -> bool:
    return file.peek(2)[:2] == b"PK"


def _require_images(path: Path, names: Sequence[str]) -> None:
    if "x" not in names:
        raise DepthguardError(
            f"{path} has no array 'x' (it holds: {', '.join(names)}): save it as np.savez(x=..., y=...)"
        )
