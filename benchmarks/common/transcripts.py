"""What each finished run printed. It is kept under the run's `--out`, for `publish`."""

import argparse
import io
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TextIO

from depthguard.atomic import replacing

OUT = Path(__file__).parents[2] / "runs"
PROGRAM = "python -m benchmarks"

BLOCK = r"(?:\|.*\n)+|```text\n(?:.*\n)*?```\n"  # a table, or an excerpt
_TABLE = re.compile(rf"^### (.+)\n\n({BLOCK})", re.MULTILINE)
_LONGEST_NAME = 200


class Tee(io.StringIO):
    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self.stream = stream

    def write(self, text: str) -> int:
        self.stream.write(text)
        self.stream.flush()

        return super().write(text)


@contextmanager
def recording(arguments: list[str]) -> Iterator[None]:
    """Keep what the block prints, if that holds a table. A rerun of a command replaces its transcript."""
    with redirect_stdout(Tee(sys.stdout)) as printed:
        yield

    if not tables(printed.getvalue()):
        return

    # These options say where a run works, and not what it measures.
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=OUT)
    parser.add_argument("--jobs")
    parser.add_argument("--downloads")
    where, what = parser.parse_known_args(arguments)

    command = shlex.join(what)
    with replacing(where.out / "printed" / file_name(command)) as file:
        file.write(f"# `{PROGRAM} {command}`\n\n{printed.getvalue()}".encode())


def file_name(command: str) -> str:
    return re.sub(r"[^A-Za-z0-9.]+", "-", command)[:_LONGEST_NAME] + ".md"


def tables(transcript: str) -> dict[str, str]:
    """By their names."""
    return dict(_TABLE.findall(transcript))
