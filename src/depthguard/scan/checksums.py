"""Which version of its file each row of a scan is about, so that ``--resume`` can tell what has changed.

A hidden file beside the output holds one stamp for each row: a hash of the file's version and of the score.
A stamp that is lost, cut short or from another scan matches nothing, and its row is then scored again.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from depthguard.atomic import private
from depthguard.numerics.noise import derive_key

_STAMP_BYTES = 8


def version_of(path: Path) -> int:
    """Changes when a file is written or replaced, even if its size and modification time are kept."""
    if path.name in ("train", "test") and not os.path.lexists(path):  # as in cifar-10-binary.tar.gz/test
        path = path.parent

    try:
        if not path.is_dir():
            return _file_version(path)
        return derive_key(*sorted(_file_version(file) for file in path.iterdir() if _is_data(file)))
    except OSError:
        return 0


def stamp(version: int, score: float | None) -> bytes:
    return derive_key(version, score).to_bytes(_STAMP_BYTES)


def read_stamps(out: Path) -> Iterator[bytes]:
    path = beside(out, "stamps")
    if path is None:
        return

    with suppress(OSError), path.open("rb") as file:
        yield from iter(lambda: file.read(_STAMP_BYTES), b"")


@contextmanager
def writing_stamps(out: Path | None, n_earlier: int) -> Iterator[Callable[[bytes], None]]:
    """Gives a function that adds a stamp. A scan goes on if they cannot be written."""
    path = beside(out, "stamps")
    file = None

    def write(row_stamp: bytes) -> None:
        if file is not None:
            with suppress(OSError):
                file.write(row_stamp)

    with ExitStack() as stack:
        if path is not None:
            with suppress(OSError):
                file = stack.enter_context(open(path, "ab", buffering=0, opener=private))
                file.truncate(n_earlier * _STAMP_BYTES)

        yield write


def beside(out: Path | None, kind: str) -> Path | None:
    """A hidden file that goes with an output, under any link to it. A pipe or a device has none."""
    if out is None or (out.exists() and not out.is_file()):
        return None

    real = out.resolve()
    return real.with_name(f".{real.name}.{kind}")


def _is_data(path: Path) -> bool:
    """Whether a file may be a part of a published data set, and not such as the scan's own output."""
    return path.suffix.lower() in (".bin", ".mat") or "-ubyte" in path.name.lower()


def _file_version(path: Path) -> int:
    status = path.stat()
    return derive_key(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
