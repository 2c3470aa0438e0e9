"""Tables that list image files with their labels, as a program or a spreadsheet saves them."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from depthguard.data.parts import Part, TextLabels
from depthguard.errors import DepthguardError, warn

_SPREADSHEET_SUFFIXES = frozenset({".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"})
_SPREADSHEET_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # a zip archive, and Office's older container
SUFFIXES = frozenset({".csv", ".tsv", ".txt"}) | _SPREADSHEET_SUFFIXES

# In order of preference, without case, spaces or punctuation.
_FILE_HEADINGS = ("file", "filepath", "path", "imagepath", "filename", "imagefile", "image")
_LABEL_HEADINGS = ("label", "labels", "classindex", "classid", "class", "classname", "target", "category")
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 50


@dataclass(frozen=True)
class ListedFile:
    line: int
    path: Path
    label: str | None  # None if the table has no such column
    extra: str | None = None  # the cell of a further column that was asked for


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    headings: list[str]

    def has_any(self, headings: Sequence[str]) -> bool:
        return any(heading in self.headings for heading in headings)


def list_table(table: Path, *, labelled: bool) -> Part:
    """The files that a table lists, which must all exist, and if ``labelled`` their labels."""
    entries = list(read_table(table))
    for entry in entries:
        if not entry.path.is_file():
            raise DepthguardError(
                f"{table}, line {entry.line}: the file {entry.path} does not exist; give paths from the "
                "table's folder, and no other rows"
            )

    paths = [entry.path for entry in entries]
    if not labelled or not entries:
        return Part(paths)
    if entries[0].label is None:
        warn(f"{table} has no 'label' column, so the model's predictions stand in")
        return Part(paths)

    return Part(paths, _labels(entries, table))


def _labels(entries: Sequence[ListedFile], table: Path) -> TextLabels:
    first_entries: dict[Path, ListedFile] = {}
    for entry in entries:
        if not entry.label:
            raise DepthguardError(f"{table}, line {entry.line} has no label: fill it in or delete the row")

        first = first_entries.setdefault(entry.path, entry)
        if first.label != entry.label:
            raise DepthguardError(
                f"{table}, lines {first.line} and {entry.line} give one file two labels: keep one"
            )

    places = {}
    for entry in reversed(entries):  # so that each label is left with its first line
        places[str(entry.label)] = f"{table}, line {entry.line}: the label {entry.label!r}"

    return TextLabels([str(entry.label) for entry in entries], places)


def read_table(table: Path, extra: str | None = None) -> Iterator[ListedFile]:
    """The rows under the header. File names are relative to the table's folder."""
    try:
        _refuse_spreadsheet(table)
        with table.open(encoding="utf-8-sig", newline="") as file:
            header = _find_header(file, table)
            yield from _entries(file, header, table, extra)
    except UnicodeDecodeError as error:
        raise DepthguardError(f"{table} is not UTF-8 text: save it as 'CSV UTF-8'") from error
    except (OSError, csv.Error) as error:
        raise DepthguardError(f"cannot read {table} as a table: {error}") from error


def _refuse_spreadsheet(table: Path) -> None:
    with table.open("rb") as file:
        start = file.read(4)

    if start in _SPREADSHEET_SIGNATURES or table.suffix.lower() in _SPREADSHEET_SUFFIXES:
        raise DepthguardError(f"{table} is a spreadsheet, and not a text table: save it as 'CSV UTF-8'")


def _find_header(file: TextIO, table: Path) -> _Header:
    """Read up to the header. A title can hold the word 'file' too, so a line with both headings wins."""
    candidates = []
    for line, text in enumerate(islice(iter(file.readline, ""), _MOST_TITLE_LINES), 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
            candidate = _Header(line, delimiter, _headings(cells))
            if candidate.has_any(_FILE_HEADINGS):
                candidates.append(candidate)

    if not candidates:
        raise DepthguardError(
            f"{table} has no header with a 'file' column: start it with the line file,label"
        )
    header = max(candidates, key=lambda candidate: candidate.has_any(_LABEL_HEADINGS))

    file.seek(0)
    for _ in range(header.line):
        file.readline()

    return header


def _entries(file: TextIO, header: _Header, table: Path, extra: str | None) -> Iterator[ListedFile]:
    file_column = _column(header, _FILE_HEADINGS, table)
    label_column = _column(header, _LABEL_HEADINGS, table)
    assert file_column is not None
    width = len(header.headings)

    extra_column = None if extra is None else _column(header, _headings([extra]), table)
    if extra is not None and extra_column is None:
        raise DepthguardError(f"{table} has no column {extra!r}: name one of {', '.join(header.headings)}")

    rows = csv.reader(file, delimiter=header.delimiter, skipinitialspace=True)
    for row in rows:
        line = header.line + rows.line_num
        cells = [cell.strip() for cell in row]
        if not any(cells) or _headings(cells) == header.headings:
            continue

        if any(cells[width:]):
            raise DepthguardError(
                f"{table}, line {line} has more cells than the header: put quotes around a name "
                f"that holds {header.delimiter!r}"
            )
        cells += [""] * (width - len(cells))

        name = cells[file_column].replace("\\", "/")
        if not name:
            raise DepthguardError(f"{table}, line {line} names no file: fill it in or delete the row")
        label = None if label_column is None else cells[label_column]
        extra_cell = None if extra_column is None else cells[extra_column]

        yield ListedFile(line, _locate(table.parent, name), label, extra_cell)


def _locate(folder: Path, name: str) -> Path:
    """An accented letter is one character or two, and macOS, other systems and editors do not agree which."""
    if name.isascii() or os.path.exists(folder / name):  # noqa: PTH110
        return folder / name

    path = folder
    for part in Path(name).parts:
        spellings = (part, unicodedata.normalize("NFC", part), unicodedata.normalize("NFD", part))
        path /= next((spelling for spelling in spellings if os.path.exists(path / spelling)), part)  # noqa: PTH110

    return path


def _headings(cells: Sequence[str]) -> list[str]:
    return [re.sub(r"[\s_\-\ufeff]", "", cell).lower() for cell in cells]


def _column(header: _Header, preferred: Sequence[str], table: Path) -> int | None:
    """Where the first of these headings stands, or None if the header has none of them."""
    for heading in preferred:
        if header.headings.count(heading) > 1:
            raise DepthguardError(f"{table} has two columns called {heading!r}: rename or delete one")
        if heading in header.headings:
            return header.headings.index(heading)

    return None
