"""Write the tables and figures of finished runs into the docs.

In a page, a line `<!-- uploads: Caught -->` stands above the table of that name that this command printed.
In prose, `<!--uploads|Caught|ROW|COLUMN-->93<!---->` holds the first number of one cell, as a whole number,
or with its decimals after a further `|.`. ROW is how the row starts. All that a command printed is kept in
benchmarks/printed, and a test holds the pages to that.
"""

import argparse
import re
import shutil
from pathlib import Path

from benchmarks.common import transcripts
from depthguard import DepthguardError

ROOT = Path(__file__).parents[2]
PRINTED = "benchmarks/printed"
PAGES = ("README.md", "docs/results.md")
PICTURES = {"papers": ("papers/hamper.png", "docs/hamper.png")}  # of a command, under --out and in the docs

MARKED_TABLE = re.compile(rf"^(<!-- ([\w-]+): (.+) -->\n)(?:{transcripts.BLOCK})?", re.MULTILINE)
MARKED_FIGURE = re.compile(r"(<!--([\w-]+)\|(.+?)\|(.+?)\|(.+?)(\|\.)?-->).*?<!---->")


def transcript_of(command: str, root: Path) -> Path:
    return root / PRINTED / transcripts.file_name(command)


def commands_of(page: str) -> set[str]:
    return {found[1] for marked in (MARKED_TABLE, MARKED_FIGURE) for found in marked.findall(page)}


def written(page: str, root: Path) -> str:
    """The page, with each marked table and figure as its command printed it."""

    def printed(command: str, name: str) -> str:
        path = transcript_of(command, root)
        tables = transcripts.tables(path.read_text("utf-8")) if path.exists() else {}
        if name not in tables:
            raise DepthguardError(f"there is no table {name!r} of `{command}`: run that command first")

        return tables[name]

    def figure(found: re.Match[str]) -> str:
        marker, command, name, row, column, has_decimals = found.groups()
        header, *rows = (line[2:-2].split(" | ") for line in printed(command, name).splitlines())

        (cells,) = (cells for cells in rows if re.sub("[`*]", "", " ".join(cells)).startswith(row))
        number = re.findall(r"[\d.]+", cells[header.index(column)])[0]

        return f"{marker}{number if has_decimals else round(float(number))}<!---->"

    page = MARKED_TABLE.sub(lambda found: found[1] + printed(found[2], found[3]), page)

    return MARKED_FIGURE.sub(figure, page)


def publish(out: Path, root: Path) -> None:
    pages = {root / name: (root / name).read_text("utf-8") for name in PAGES}
    (root / PRINTED).mkdir(parents=True, exist_ok=True)

    for command in set().union(*map(commands_of, pages.values())):
        fresh = out / "printed" / transcripts.file_name(command)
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
    parser.add_argument("--out", type=Path, default=transcripts.OUT, help="as it was given to those runs")

    publish(parser.parse_args().out, ROOT)
