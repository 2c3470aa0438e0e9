"""Results as CSV, one file for each data set. They carry a long run from one machine to the next."""

import csv
import io
import json
from pathlib import Path

from benchmarks.papers.scoring import Row
from depthguard.atomic import replacing

_TEXT = {"data", "setting", "detector", "attack", "machine", "case"}


def load(folder: Path) -> list[Row]:
    return [
        {
            key: cell if key in _TEXT else json.loads(cell)
            for key, cell in row.items()
            if cell or key == "detector"
        }
        for path in sorted(folder.glob("*.csv"))
        for row in csv.DictReader(io.StringIO(path.read_text("utf-8")))
    ]


def save(rows: list[Row], folder: Path) -> None:
    for data in {row["data"] for row in rows}:
        own, text = [row for row in rows if row["data"] == data], io.StringIO()
        columns = dict.fromkeys(key for row in own for key in row if key != "case")
        writer = csv.DictWriter(text, [*columns, "case"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(own)
        with replacing(folder / f"{data}.csv") as file:
            file.write(text.getvalue().encode())
