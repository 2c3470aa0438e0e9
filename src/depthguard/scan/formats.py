"""Rows as CSV, JSON Lines or Parquet: writing them, and reading back what an earlier scan left.

``read`` gives each whole record with a position. Given that position as ``keep``, ``write`` goes on after it.
"""

import csv
import json
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

from depthguard.atomic import private, replacing
from depthguard.errors import DepthguardError, import_extra
from depthguard.pipeline.rows import Cells, kind_of

FIRST_COLUMNS = ["input", "label", "score", "p_value", "flagged", "error"]

_ARROW_TYPES = {str: "string", int: "int64", float: "float64", bool: "bool"}
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # as a spreadsheet would see it
_MOST_LINES_IN_A_ROW = 8
_ROW_GROUP = 8192


class Format(ABC):
    """One kind of output file."""

    @abstractmethod
    def write(
        self, path: Path | None, columns: Sequence[str], records: Iterable[Cells], keep: int
    ) -> None: ...

    @abstractmethod
    def read(self, path: Path, columns: Sequence[str]) -> Iterator[tuple[Cells, int]]: ...

    def spelling(self, name: str) -> str:
        """An input's name as it reads back."""
        return name


def output_format(path: Path | None) -> Format:
    """The format that a file name asks for. Standard output gets CSV."""
    formats: dict[str, type[Format]] = {".csv": _Csv, ".jsonl": _JsonLines, ".parquet": _Parquet}
    suffix = ".csv" if path is None else path.suffix.lower()
    if suffix not in formats:
        raise DepthguardError(f"--out {path} names no format: end it in .csv, .jsonl or .parquet")

    return formats[suffix]()


def could_be_a_scan(path: Path) -> bool:
    """Whether a file starts as a scan's output does, in any format and however early it was cut."""
    with path.open("rb") as file:
        start = file.read(4096)

    if start.startswith(b"PAR1"):
        return (
            import_extra("pyarrow.parquet", "parquet").read_schema(path).names[: len(FIRST_COLUMNS)]
            == FIRST_COLUMNS
        )
    if start.startswith(b'{"input": '):
        return (
            b"\n" not in start
            or list(json.loads(start.splitlines()[0]))[: len(FIRST_COLUMNS)] == FIRST_COLUMNS
        )

    header = ",".join(FIRST_COLUMNS).encode()
    return start.startswith(header) or header.startswith(start) or b'{"input": '.startswith(start)


class _Text(Format):
    """Each row is flushed as it comes, so a scan that is killed keeps it. Positions are in bytes."""

    def write(self, path: Path | None, columns: Sequence[str], records: Iterable[Cells], keep: int) -> None:
        if path is None:
            sys.stdout.flush()
            self._append(sys.stdout.buffer, self._header(columns), records)
        elif keep:
            with path.open("r+b") as file:
                file.seek(keep)
                file.truncate()
                self._append(file, "", records)
        else:
            with open(path, "wb", opener=private) as new_file:
                self._append(new_file, self._header(columns), records)

    def read(self, path: Path, columns: Sequence[str]) -> Iterator[tuple[Cells, int]]:
        header = self._header(columns).encode()
        opening = header or b'{"input": '

        with path.open("rb") as file:
            if not opening.startswith(file.read(len(opening))):
                raise ValueError(f"it does not start with {opening.decode().strip()}")

            position = file.seek(len(header))
            for row in self._whole_rows(file):
                position += len(row)
                yield self._parse(row.decode(), columns), position

    def _append(self, file: BinaryIO, header: str, records: Iterable[Cells]) -> None:
        for text in chain([header], map(self._line, records)):
            file.write(text.encode())
            file.flush()

    def _header(self, columns: Sequence[str]) -> str:
        return ""

    def _whole_rows(self, file: BinaryIO) -> Iterator[bytes]:
        return (line for line in file if line.endswith(b"\n"))

    @abstractmethod
    def _line(self, record: Cells) -> str: ...

    @abstractmethod
    def _parse(self, line: str, columns: Sequence[str]) -> Cells: ...


class _JsonLines(_Text):
    def _line(self, record: Cells) -> str:
        return json.dumps(record, ensure_ascii=False) + "\n"

    def _parse(self, line: str, columns: Sequence[str]) -> Cells:
        record = json.loads(line)
        _require_columns(list(record), columns)

        return record


class _Csv(_Text):
    def spelling(self, name: str) -> str:
        # Unlike the usual apostrophe, this leaves a path that still opens the file.
        return f"./{name}" if _FORMULA.match(name) else name

    def _header(self, columns: Sequence[str]) -> str:
        return ",".join(map(_csv_cell, columns)) + "\n"

    def _line(self, record: Cells) -> str:
        respelt = record | {"input": self.spelling(record["input"])}
        return ",".join(map(_csv_cell, respelt.values())) + "\n"

    def _whole_rows(self, file: BinaryIO) -> Iterator[bytes]:
        row = b""
        for line in super()._whole_rows(file):
            row += line
            if row.count(b'"') % 2 == 0:  # otherwise the line break is inside a name
                yield row
                row = b""

        if row.count(b"\n") > _MOST_LINES_IN_A_ROW:
            raise ValueError("a quotation mark is never closed")

    def _parse(self, line: str, columns: Sequence[str]) -> Cells:
        return dict(zip(columns, next(csv.reader([line])), strict=True))


def _csv_cell(value: Any) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        return json.dumps(value)

    text = f"'{value}" if _FORMULA.match(value) else value
    # Semicolons and tabs are quoted too, since some spreadsheets start a new cell there.
    if re.search(r'[",;\t\r\n]', text):
        return '"' + text.replace('"', '""') + '"'

    return text


class _Parquet(Format):
    """Readable only once it is closed, so it is closed on an error or a signal too. Positions count rows."""

    def __init__(self) -> None:
        self._arrow = import_extra("pyarrow", "parquet")
        self._parquet = import_extra("pyarrow.parquet", "parquet")

    def write(self, path: Path | None, columns: Sequence[str], records: Iterable[Cells], keep: int) -> None:
        assert path is not None
        schema = self._arrow.schema([(name, _ARROW_TYPES[kind_of(name)]) for name in columns])
        row_group: list[Cells] = []

        def add(record: Cells) -> None:
            row_group.append(record)
            if len(row_group) == _ROW_GROUP:
                flush()

        def flush() -> None:
            table = self._arrow.Table.from_pylist(row_group, schema)
            row_group.clear()
            writer.write_table(table)

        interruption = None
        with replacing(path) as file, self._parquet.ParquetWriter(file, schema) as writer:
            for record, _ in islice(self.read(path, columns), keep):
                add(record)

            try:
                for record in records:
                    add(record)
            except BaseException as error:
                interruption = error

            if row_group:
                flush()

        if interruption is not None:
            raise interruption

    def read(self, path: Path, columns: Sequence[str]) -> Iterator[tuple[Cells, int]]:
        with self._parquet.ParquetFile(path) as file:
            _require_columns(file.schema_arrow.names, columns)

            records = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(_ROW_GROUP))
            for position, record in enumerate(records, 1):
                yield record, position


def _require_columns(found: Sequence[str], columns: Sequence[str]) -> None:
    if list(found) != list(columns):
        raise ValueError(f"its columns are not {','.join(columns)}")
