"""Compute a figure of the docs from the models and images. `NAME --help` lists a command's options."""

import argparse
import ast
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.common import transcripts
from benchmarks.common.transcripts import PROGRAM
from benchmarks.runs import RUNS
from depthguard import DepthguardError


def summary(name: str) -> str:
    """The first line of the module's docstring. It is read and not imported, as some commands need extras."""
    module, *options = RUNS[name].split()
    file = Path(__file__).parent / f"{module.replace('.', '/')}.py"
    first_line = (ast.get_docstring(ast.parse(file.read_bytes())) or "").partition("\n")[0]

    return f"{first_line} ({' '.join(options)})" if options else first_line


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        PROGRAM,
        description=__doc__,
        epilog="\n".join(f"{name:14}{summary(name)}" for name in RUNS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=RUNS, metavar="NAME", help="one of the commands below")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="the command's own")
    chosen = parser.parse_args(arguments)

    module, *options = RUNS[chosen.name].split()
    command = import_module(f"benchmarks.{module}")
    original = sys.argv
    sys.argv = [f"{PROGRAM} {chosen.name}", *options, *chosen.options]

    try:
        with transcripts.recording([chosen.name, *chosen.options]):
            command.main()
    except DepthguardError as error:
        sys.exit(f"error: {error}")
    finally:
        sys.argv = original


if __name__ == "__main__":
    main()
