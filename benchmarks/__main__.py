"""Compute a figure of the docs from the models and images. `NAME --help` lists a command's options."""

import argparse
import ast
import sys
from importlib import import_module
from pathlib import Path

from benchmarks import _transcripts
from benchmarks._transcripts import PROGRAM
from depthguard import DepthguardError


def commands() -> dict[str, Path]:
    """Each public file of this folder is a command, which its ``main()`` runs."""
    files = sorted(Path(__file__).parent.glob("[!_]*.py"))

    return {file.stem.replace("_", "-"): file for file in files}


def summary(file: Path) -> str:
    """The first line of the docstring. It is read and not imported, as some commands need extras."""
    docstring = ast.get_docstring(ast.parse(file.read_bytes())) or ""

    return docstring.partition("\n")[0]


def main(arguments: list[str] | None = None) -> None:
    files = commands()
    parser = argparse.ArgumentParser(
        PROGRAM,
        description=__doc__,
        epilog="\n".join(f"{name:12}{summary(file)}" for name, file in files.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=files, metavar="NAME", help="one of the commands below")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="the command's own")
    chosen = parser.parse_args(arguments)

    command = import_module(f"benchmarks.{files[chosen.name].stem}")
    original = sys.argv
    sys.argv = [f"{PROGRAM} {chosen.name}", *chosen.options]

    try:
        with _transcripts.recording([chosen.name, *chosen.options]):
            command.main()
    except DepthguardError as error:
        sys.exit(f"error: {error}")
    finally:
        sys.argv = original


if __name__ == "__main__":
    main()
