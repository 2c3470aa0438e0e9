"""Write the tables of finished runs into the docs. It measures nothing.

In a page, a line `<!-- table 2 of: fusion --left-out -->` stands above the second table that this command
printed. All that it printed is kept in benchmarks/printed, and a test holds the pages to that.
"""

import argparse
import re
import shutil
from pathlib import Path

from benchmarks import _transcripts
from depthguard import DepthguardError

ROOT = Path(__file__).parents[1]
PRINTED = "benchmarks/printed"
PAGES = ("README.md", "docs/results.md")
PICTURES = {"papers": ("papers/hamper.png", "docs/hamper.png")}  # of a command, under --out and in the docs

MARKED_TABLE = re.compile(r"^(<!-- table (\d+) of: (.+) -->\n)(?:\|.*\n)*", re.MULTILINE)


def transcript_of(command: str, root: Path) -> Path:
    return root / PRINTED / _transcripts.file_name(command)


def commands_of(page: str) -> set[str]:
    return {command for _, _, command in MARKED_TABLE.findall(page)}


def written(page: str, root: Path) -> str:
    """The page, with each marked table as its command printed it."""

    def table(found: re.Match[str]) -> str:
        marker, number, command = found.groups()
        path = transcript_of(command, root)
        tables = _transcripts.tables(path.read_text("utf-8")) if path.exists() else []
        if not 1 <= int(number) <= len(tables):
            raise DepthguardError(f"there is no table {number} of `{command}`: run that command first")

        return marker + tables[int(number) - 1]

    return MARKED_TABLE.sub(table, page)


def publish(out: Path, root: Path) -> None:
    pages = {root / name: (root / name).read_text("utf-8") for name in PAGES}
    (root / PRINTED).mkdir(parents=True, exist_ok=True)

    for command in set().union(*map(commands_of, pages.values())):
        fresh = out / "printed" / _transcripts.file_name(command)
        if not fresh.exists():
            continue

        shutil.copyfile(fresh, transcript_of(command, root))
        if command in PICTURES:
            drawn, shown = PICTURES[command]
            shutil.copyfile(out / drawn, root / shown)

    for path, text in {path: written(page, root) for path, page in pages.items()}.items():
        path.write_text(text, "utf-8", newline="\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=_transcripts.RUNS, help="as it was given to those runs")

    publish(parser.parse_args().out, ROOT)
