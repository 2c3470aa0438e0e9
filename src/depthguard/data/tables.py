"""Tables that list image files with their labels, as a program or a spreadsheet saves them."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from depthguard.errors import DepthguardError

SUFFIXES = frozenset({".csv", ".tsv", ".txt"})

# Headings, in order of preference, without case, spaces or punctuation.
_FILE = ("file", "filepath", "path", "imagepath", "filename", "imagefile", "image")
_LABEL = ("label", "labels", "classindex", "classid", "class", "classname", "target", "category")
_MOST_TITLE_LINES = 50


@dataclass(frozen=True)
class Entry:
    line: int
    path: Path
    label: str | None  # None if the table has no such column


def read_table(path: Path) -> Iterator[Entry]:
    """The rows under the header. File names are relative to the table's folder."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            skipped, delimiter, header = _find_header(file, path)
            files, labels = _column(header, _FILE, path), _column(header, _LABEL, path)
            assert files is not None
            rows = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            for row in rows:
                line, cells = skipped + rows.line_num, [cell.strip() for cell in row]
                if not any(cells) or _headings(cells) == header:
                    continue
                if any(cells[len(header) :]):
                    raise DepthguardError(
                        f"{path}, line {line} has more cells than the header: put quotes around a name "
                        f"that holds {delimiter!r}"
                    )
                cells += [""] * len(header)
                if not cells[files]:
                    raise DepthguardError(f"{path}, line {line} names no file: fill it in or delete the row")
                name = cells[files].replace("\\", "/")
                yield Entry(line, path.parent / name, None if labels is None else cells[labels])
    except UnicodeDecodeError as error:
        raise DepthguardError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8'") from error
    except (OSError, csv.Error) as error:
        raise DepthguardError(f"cannot read {path} as a table: {error}") from error


def _find_header(file: TextIO, path: Path) -> tuple[int, str, list[str]]:
    """Read up to the header. A title can hold the word 'file' too, so a line with both headings wins."""
    lines = list(islice(iter(file.readline, ""), _MOST_TITLE_LINES))
    readings = [
        (number, delimiter, _headings(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))))
        for number, line in enumerate(lines, 1)
        for delimiter in ",;\t|"
    ]
    found = [reading for reading in readings if set(reading[2]) & set(_FILE)]
    if not found:
        raise DepthguardError(f"{path} has no header with a 'file' column: start it with the line file,label")
    header = max(found, key=lambda reading: bool(set(reading[2]) & set(_LABEL)))
    file.seek(0)
    for _ in range(header[0]):
        file.readline()
    return header


def _headings(cells: Sequence[str]) -> list[str]:
    return [re.sub(r"[\s_\-\ufeff]", "", cell).lower() for cell in cells]


def _column(header: list[str], names: Sequence[str], path: Path) -> int | None:
    name = next((name for name in names if name in header), None)
    if name is not None and header.count(name) > 1:
        raise DepthguardError(f"{path} has two columns called {name!r}: rename or delete one")
    return None if name is None else header.index(name)
