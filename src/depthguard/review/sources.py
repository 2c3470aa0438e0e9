"""The verdicts in a log or in a scan's output, read one at a time."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from depthguard.data import log_files
from depthguard.errors import DepthguardError, first_line, import_extra
from depthguard.monitor.marks import LINKS
from depthguard.pipeline.rows import Cells, Row

_SCAN_COLUMNS = {"input", "label", "p_value", "flagged"}
_DIGEST = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class Placed(Row):
    """A row with a verdict, and its place on the page's timeline."""

    p_value: float = 1
    flagged: bool = False
    position: float = 0  # seconds since 1970 in a log, and the row's number in a scan

    @property
    def identity(self) -> object:
        """Equal for an image that came several times."""
        return self.sha256 or self.position

    @property
    def predicted(self) -> str:
        return self.class_name or f"class {self.label}"

    @property
    def second_answer(self) -> str | None:
        return self.second_class_name or (None if self.second_label is None else f"class {self.second_label}")

    @property
    def verdicts(self) -> list[str]:
        """The worst comes first."""
        return [name for name in ("flagged", "disputed", "probing") if self.cell(name)] or ["passed"]

    @property
    def verdict(self) -> str:
        return self.verdicts[0]

    @property
    def marked_cluster(self) -> str | None:
        """None if only the client was marked."""
        return str(self.cluster) if self.marked_by == LINKS else None


def read_log(folder: Path) -> Iterator[Placed | None]:
    """None stands for a line that is damaged."""
    paths = log_files.segments(folder)
    if not paths:
        raise DepthguardError(f"{folder} holds no {log_files.SEGMENTS}: give the folder of `serve --log`")

    for path in paths:
        try:
            file = path.open("rb")
        except FileNotFoundError:  # the running service has just removed it
            continue

        with file:
            for line in file:
                yield _or_none(_log_entry, line)


def read_scan(path: Path) -> Iterator[Placed | None]:
    """None stands for a row without a verdict."""
    readers = {".csv": _csv_records, ".jsonl": _json_records, ".parquet": _parquet_records}
    advice = "give the folder of `serve --log`, or a .csv, .jsonl or .parquet file of `scan --out`"
    if not path.is_file():
        raise DepthguardError(f"{path} does not exist: {advice}")
    if path.suffix.lower() not in readers:
        raise DepthguardError(f"cannot review {path}: {advice}")

    try:
        for row, record in enumerate(readers[path.suffix.lower()](path)):
            if row == 0 and not (isinstance(record, dict) and record.keys() >= _SCAN_COLUMNS):
                raise ValueError("it lacks a scan's columns")
            yield _or_none(_scan_entry, record, row)
    except (ValueError, csv.Error) as error:
        raise DepthguardError(f"cannot review {path} ({first_line(error)}): {advice}") from error


def timestamp(text: str) -> float:
    """Of a time in ISO 8601, which is in UTC unless it says otherwise."""
    time = datetime.fromisoformat(text)
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _or_none(parse: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return parse(*arguments)
    except (ValueError, TypeError, LookupError, AttributeError):
        return None


def _log_entry(line: bytes) -> Placed:
    row = _with_verdict(json.loads(line))

    # The hash becomes a file's name.
    if not _DIGEST.fullmatch(row.sha256 or "") or not 0 < (row.fpr or 0) < 1:
        raise ValueError("not a line of a log")

    return replace(row, position=timestamp(row.time or ""))


def _scan_entry(cells: Cells, number: int) -> Placed:
    row = _with_verdict(cells)

    return replace(row, position=number, monitored=None if row.probing is None else True)


def _with_verdict(cells: Cells) -> Placed:
    row = Row.parse(cells)
    if not row.has_verdict or not 0 <= (row.p_value or 0) <= 1:
        raise ValueError("no verdict")

    return Placed(**vars(row))


def _csv_records(path: Path) -> Iterator[Cells]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        yield from csv.DictReader(file)


def _json_records(path: Path) -> Iterator[Cells]:
    with path.open("rb") as file:
        for line in file:
            yield _or_none(json.loads, line)


def _parquet_records(path: Path) -> Iterator[Cells]:
    with import_extra("pyarrow.parquet", "parquet").ParquetFile(path) as file:
        for batch in file.iter_batches():
            yield from batch.to_pylist()
