"""What shows that a scan's rows are still true, so that ``--resume`` need not score them again.

A hidden file beside the output starts with a checksum of the guard and its rate. Then it holds one for each
row: of the input's content, its client and its verdict.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from depthguard.api.guard import Guard, fitted
from depthguard.atomic import private
from depthguard.numerics.noise import derive_key
from depthguard.pipeline.rows import Row

_BYTES = 8


def guard_checksum(guard: Guard) -> bytes:
    """The depth and the resize may be given when a guard is loaded."""
    preprocessing = fitted(guard).classifier.preprocessing

    return _checksum(guard.describe()["checksum"], preprocessing.bits, str(preprocessing.resize))


def row_checksum(row: Row) -> bytes:
    return _checksum(row.sha256, row.client, row.label, row.score, row.p_value, row.flagged, row.disputed)


def read_checksums(out: Path) -> Iterator[bytes]:
    path = beside(out, "checksums")
    if path is None:
        return

    with suppress(OSError), path.open("rb") as file:
        yield from iter(lambda: file.read(_BYTES), b"")


@contextmanager
def writing_checksums(out: Path | None, guard: Guard, n_earlier: int) -> Iterator[Callable[[Row], None]]:
    """Gives a function that adds a row's. A scan goes on if they cannot be written."""
    path = beside(out, "checksums")
    file = None

    def write(row: Row) -> None:
        if file is not None:
            with suppress(OSError):
                file.write(row_checksum(row))

    with ExitStack() as stack:
        if path is not None:
            with suppress(OSError):
                file = stack.enter_context(open(path, "ab", buffering=0, opener=private))
                file.truncate((1 + n_earlier) * _BYTES if n_earlier else 0)
                file.write(b"" if n_earlier else guard_checksum(guard))

        yield write


def beside(out: Path | None, kind: str) -> Path | None:
    """A hidden file that goes with an output, under any link to it. A pipe or a device has none."""
    if out is None or (out.exists() and not out.is_file()):
        return None

    real = out.resolve()
    return real.with_name(f".{real.name}.{kind}")


def _checksum(*values: object) -> bytes:
    return derive_key(*values).to_bytes(_BYTES)
