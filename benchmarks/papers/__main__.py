"""Measure groups of the papers' tables, and print them beside the published figures.

A rerun keeps the cases that are done. With --print, nothing is measured.
"""

import csv
import io
import json
from dataclasses import fields
from pathlib import Path

from benchmarks.common import ROOT, measure, parser
from benchmarks.papers import plans
from benchmarks.papers.lab import Sizes
from benchmarks.papers.scoring import Row
from benchmarks.papers.tables import TABLES, Results
from depthguard.atomic import replacing


def main(arguments: list[str] | None = None) -> None:
    command = parser(__doc__)
    command.add_argument("groups", nargs="+", choices=[*TABLES, "cifar"], help="cifar: all but MNIST's")
    for size in fields(Sizes):
        command.add_argument(f"--{size.name}", type=int, default=size.default, help="images (%(default)s)")
    command.add_argument("--cache", type=Path, default=ROOT / "runs/papers-cache", help="attacks and guards")
    command.add_argument("--print", action="store_true", help="only print what has been measured")
    command.add_argument("--save", type=Path, metavar="FOLDER", help="write every attack's figures as CSV")
    options = command.parse_args(arguments)
    sizes = Sizes(*(getattr(options, size.name) for size in fields(Sizes)))
    named = options.groups
    groups = [name for name in TABLES if name in named or ("cifar" in named and "mnist" not in name)]
    folder = options.out / "papers" / str(sizes)
    case = plans.Runner(sizes, options.device, options.cache)
    try:
        if not options.print:
            measure(case, plans.queue([name for name in groups if name != "time"]), folder, options.jobs)
            measure(case, plans.queue([name for name in groups if name == "time"]), folder)  # alone
    finally:
        rows = [row for path in sorted(folder.glob("*.json")) for row in json.loads(path.read_text())]
        for name in groups:
            TABLES[name](Results(rows))
        for data in {row["data"] for row in rows} if options.save else ():
            _save([row for row in rows if row["data"] == data], options.save / f"papers-{data}.csv")


def _save(rows: list[Row], path: Path) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, dict.fromkeys(key for row in rows for key in row), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    with replacing(path) as file:
        file.write(text.getvalue().encode())


if __name__ == "__main__":
    main()
