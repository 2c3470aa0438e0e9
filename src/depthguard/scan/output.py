"""A scan's output: which columns it has, where it may go, and rows to and from it."""

import csv
import errno
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from filelock import FileLock, Timeout

from depthguard.api.guard import Guard
from depthguard.errors import DepthguardError, first_line, warn
from depthguard.pipeline.rows import SIGNAL
from depthguard.scan.checksums import beside
from depthguard.scan.formats import FIRST_COLUMNS, output_format
from depthguard.scan.scoring import Scanned, signal_names

MARK_COLUMNS = ("probing", "marked_by", "cluster")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Layout:
    """Which columns follow the six that every scan has."""

    names: bool = False
    signals: tuple[str, ...] = ()
    marks: bool = False
    client_column: str | None = None  # of the input tables

    @property
    def columns(self) -> list[str]:
        columns = [*FIRST_COLUMNS]
        if self.names:
            columns.append("class_name")
        if self.signals:
            columns += ["driver", *(SIGNAL + name for name in self.signals)]
        if self.marks:
            columns += MARK_COLUMNS
        if self.client_column is not None:
            columns.append("client")

        # Last, so that no column of an earlier release moves.
        columns += ["disputed", "second_label"]
        if self.names:
            columns.append("second_class_name")

        return columns


def choose_layout(
    guard: Guard,
    out: Path | None,
    *,
    names: bool | None,
    explain: bool,
    monitor: bool,
    client_column: str | None,
) -> Layout:
    """The columns that the options ask for. ``names`` is None if the user did not say."""
    has_names = bool(guard.classifier.classes)
    if names and not has_names:
        raise DepthguardError("--names needs class names, and this guard has none: give them with --classes")
    if names is None:
        # Programs read CSV by position, so there no column comes unasked between the others.
        may_add_columns = sys.stdout.isatty() if out is None else out.suffix.lower() != ".csv"
        names = has_names and may_add_columns

    signals = signal_names(guard) if explain else ()
    if explain and not signals:
        warn(f"{guard.detector} has only one signal, its score, so --explain adds nothing")

    return Layout(names, signals, monitor, client_column)


@contextmanager
def locked(out: Path | None) -> Iterator[None]:
    """Keep other scans off an output. The system frees the lock when a process ends, however it does."""
    lock_file = beside(out, "lock")

    with ExitStack() as stack:
        try:
            if lock_file is not None:
                stack.enter_context(FileLock(lock_file, timeout=0))
        except Timeout:
            raise DepthguardError(f"another scan is writing {out}: wait for it, or change --out") from None
        except (OSError, NotImplementedError) as error:
            warn(f"cannot lock {out} ({first_line(error)}), so run no other scan with this --out")

        yield


def write_rows(rows: Iterable[Scanned], path: Path | None, layout: Layout, keep: int = 0) -> None:
    """Replace the file, or go on from a ``keep`` of ``read_rows``. It is not touched until a row is ready."""
    columns = layout.columns
    records = (row.cells(columns) for row in rows)
    first = list(islice(records, 1))

    try:
        output_format(path).write(path, columns, chain(first, records), keep)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise

        then = ", then run this again with --resume" if path else ""
        raise DepthguardError(
            f"cannot write {path or 'the output'}, as the disk is full ({error.strerror}): make room{then}"
        ) from error


def read_rows(path: Path, layout: Layout) -> Iterator[tuple[Scanned, int]]:
    """The verdict and marks of each whole row, with the ``keep`` that makes ``write_rows`` go on after it."""
    reader = output_format(path)
    if not path.stat().st_size:
        return

    try:
        for record, keep in reader.read(path, layout.columns):
            row = Scanned.parse(record)
            if row.error is None and not (row.has_verdict and row.score is not None):
                raise ValueError(f"the row of {row.input} has neither a verdict nor an error")

            yield row, keep
    except (ValueError, TypeError, csv.Error) as error:
        raise DepthguardError(
            f"cannot resume {path}, which was edited or written with other options ({first_line(error)}): "
            "give the options of the first scan, or another --out"
        ) from error
