"""Measure groups of the papers' tables, and print them beside the published figures.

A rerun keeps the cases that are done. With --print, nothing is measured.
"""

import json
from dataclasses import fields
from pathlib import Path

from benchmarks.common import ROOT, measure, parser
from benchmarks.papers import plans, saved
from benchmarks.papers.lab import Sizes
from benchmarks.papers.tables import TABLES, Results


def main(arguments: list[str] | None = None) -> None:
    command = parser(__doc__)
    command.add_argument("groups", nargs="+", choices=[*TABLES, "cifar"], help="cifar: all but MNIST's")
    for size in fields(Sizes):
        command.add_argument(f"--{size.name}", type=int, default=size.default, help="images (%(default)s)")
    command.add_argument("--cache", type=Path, default=ROOT / "runs/papers-cache", help="attacks and guards")
    command.add_argument("--print", action="store_true", help="only print what has been measured")
    command.add_argument("--save", type=Path, metavar="FOLDER", help="keep the results here too, as CSV")
    options = command.parse_args(arguments)
    sizes = Sizes(*(getattr(options, size.name) for size in fields(Sizes)))
    named = options.groups
    groups = [name for name in TABLES if name in named or ("cifar" in named and "mnist" not in name)]
    folder = options.out / "papers" / str(sizes)
    case = plans.Runner(sizes, options.device, options.cache)
    kept = saved.load(options.save / str(sizes)) if options.save else []
    done = {row["case"] for row in kept}
    try:
        if not options.print:
            shared = plans.queue([name for name in groups if name != "time"], done)
            measure(case, shared, folder, options.jobs)
            measure(case, plans.queue([name for name in groups if name == "time"], done), folder)  # alone
    finally:
        fresh = [row for path in folder.glob("*.json") for row in json.loads(path.read_text())]
        rows = sorted(kept + [row for row in fresh if row["case"] not in done], key=lambda row: row["case"])
        if options.save:
            saved.save(rows, options.save / str(sizes))
        for name in groups:
            TABLES[name](Results(rows))


if __name__ == "__main__":
    main()
