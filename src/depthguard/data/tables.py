"""Tables that list image files with their labels, as a program or a spreadsheet saves them."""

import csv
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TextIO

from depthguard.data import folders
from depthguard.data.parts import Part, TextLabels
from depthguard.errors import DepthguardError, warn

_SPREADSHEET_SUFFIXES = frozenset({".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"})
_SPREADSHEET_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # a zip archive, and Office's older container
SUFFIXES = frozenset({".csv", ".tsv", ".txt"}) | _SPREADSHEET_SUFFIXES

# In order of preference, without case, spaces or punctuation.
_FILE_HEADINGS = ("file", "filepath", "path", "imagepath", "filename", "imagefile", "image")
_LABEL_HEADINGS = ("label", "labels", "classindex", "classid", "class", "classname", "target", "category")
_DELIMITERS = ",;\t|"
_SEPARATORS = _DELIMITERS + '" \r\n'

# A line of a list that has no header, such as ImageNet's.
_IMAGE_NAME = f".*(?:{'|'.join(map(re.escape, sorted(folders.SUFFIXES)))})"
_PATH_AND_CLASS = re.compile(f'"?(?P<path>{_IMAGE_NAME})(?:[{_SEPARATORS}](?P<label>.*))?', re.IGNORECASE)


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
    if all(entry.label is None for entry in entries):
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
    """File names are relative to the table's folder."""
    try:
        _refuse_spreadsheet(table)
        with table.open(encoding="utf-8-sig", newline="") as file:
            yield from _rows(file, table, extra)
    except UnicodeDecodeError as error:
        raise DepthguardError(f"{table} is not UTF-8 text: save it as 'CSV UTF-8'") from error
    except (OSError, csv.Error) as error:
        raise DepthguardError(f"cannot read {table} as a table: {error}") from error


def _refuse_spreadsheet(table: Path) -> None:
    with table.open("rb") as file:
        start = file.read(4)

    if start in _SPREADSHEET_SIGNATURES or table.suffix.lower() in _SPREADSHEET_SUFFIXES:
        raise DepthguardError(f"{table} is a spreadsheet, and not a text table: save it as 'CSV UTF-8'")


def _rows(file: TextIO, table: Path, extra: str | None) -> Iterator[ListedFile]:
    """A table starts at its header. Only a list that has an image's path on its first line needs none."""
    is_first = True
    for line, text in enumerate(iter(file.readline, ""), 1):
        for delimiter in _DELIMITERS:
            headings = _headings(next(csv.reader([text], delimiter=delimiter, skipinitialspace=True)))
            if any(heading in _FILE_HEADINGS for heading in headings):
                return _entries(file, _Header(line, delimiter, headings), table, extra)

        if is_first and extra is None and _PATH_AND_CLASS.fullmatch(text.strip()):
            return _bare_entries(enumerate(chain([text], file), line), table)
        is_first &= not text.strip(_SEPARATORS)

    raise DepthguardError(
        f"{table} has no header with a 'file' column: head the paths 'file', and the classes 'label'"
    )


def _bare_entries(lines: Iterable[tuple[int, str]], table: Path) -> Iterator[ListedFile]:
    for line, text in lines:
        found = _PATH_AND_CLASS.fullmatch(text.strip())
        name, label = found.group("path", "label") if found else (text.strip(_SEPARATORS), None)
        if name:
            yield ListedFile(line, _locate(table.parent, name), (label or "").strip(_SEPARATORS) or None)


def _entries(file: TextIO, header: _Header, table: Path, extra: str | None) -> Iterator[ListedFile]:
    file_column = _column(header, _FILE_HEADINGS, table)
    label_column = _column(header, _LABEL_HEADINGS, table)
    assert file_column is not None
    width = len(header.headings)

    extra_column = None if extra is None else _column(header, _headings([extra]), table)
    if extra is not None and extra_column is None:
        raise DepthguardError(f"{table} has no column {extra!r}: name one of {', '.join(header.headings)}")

    for line, cells in _cells(file, header, table, file_column):
        if not any(cells) or _headings(cells) == header.headings:
            continue

        if any(cells[width:]):
            raise DepthguardError(
                f"{table}, line {line} has more cells than the header: put quotes around a name "
                f"that holds {header.delimiter!r}"
            )
        cells += [""] * (width - len(cells))

        name = cells[file_column]
        if not name:
            raise DepthguardError(f"{table}, line {line} names no file: fill it in or delete the row")
        label = None if label_column is None else cells[label_column]
        extra_cell = None if extra_column is None else cells[extra_column]

        yield ListedFile(line, _locate(table.parent, name), label, extra_cell)


def _cells(file: TextIO, header: _Header, table: Path, file_column: int) -> Iterator[tuple[int, list[str]]]:
    """Each row's first line, and its cells. A quote that is left open would take in the rows after it."""
    rows = csv.reader(file, delimiter=header.delimiter, skipinitialspace=True)
    line = header.line + 1
    open_quote = "{}, line {} opens a quote that runs over the next rows: close it, or delete it"

    def is_a_row(text: str) -> bool:
        name = "".join(text.split(header.delimiter)[file_column:][:1]).strip(_SEPARATORS)
        return bool(re.fullmatch(_IMAGE_NAME, name, re.IGNORECASE)) or os.path.isfile(table.parent / name)  # noqa: PTH113

    try:
        for row in rows:
            if any(is_a_row(text) for cell in row for text in cell.splitlines()[1:]):
                raise DepthguardError(open_quote.format(table, line))

            yield line, [cell.strip() for cell in row]
            line = header.line + rows.line_num + 1
    except csv.Error as error:  # a cell has outgrown its limit
        raise DepthguardError(open_quote.format(table, line)) from error


def _locate(folder: Path, name: str) -> Path:
    """An accented letter is one character or two, and macOS, other systems and editors do not agree which."""
    name = name.replace("\\", "/")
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
