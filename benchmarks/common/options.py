"""The options that every measuring command has."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.common.transcripts import OUT


@dataclass(frozen=True)
class Size:
    """An option that sets how much work a command does."""

    default: int
    few: int  # under --few
    help: str


class SetSizes(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        vars(namespace).update(self.const)


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    options.add_argument("--device", default="cpu")
    options.add_argument("--jobs", type=count, default=1, help="processes that share the work")
    options.add_argument("--out", type=Path, default=OUT, help="keeps finished cases and generated attacks")

    return options


def add_sizes(options: argparse.ArgumentParser, **sizes: Size) -> None:
    """An option for each size, and `--few`, which makes them all small."""
    for name, size in sizes.items():
        options.add_argument(f"--{name}", type=count, default=size.default, help=f"{size.help} (%(default)s)")

    few = {name: size.few for name, size in sizes.items()}
    spelt_out = " ".join(f"--{name} {value}" for name, value in few.items())
    options.add_argument("--few", action=SetSizes, nargs=0, const=few, help=f"a trial run: {spelt_out}")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1 up")

    return int(text)
