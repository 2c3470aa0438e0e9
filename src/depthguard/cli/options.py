"""Options that several commands share. Those that name a model are in ``model_options.py``."""

from pathlib import Path
from typing import Annotated

import typer

from depthguard.errors import DepthguardError

GuardFile = Annotated[Path, typer.Argument(metavar="GUARD", help="A guard file written by `fit`.")]
Seed = Annotated[int, typer.Option(help="The same seed and data give the same result.")]
Float = Annotated[bool, typer.Option("--float", help="Keep float pixels, as the papers do, not 8-bit ones.")]
Reference = Annotated[
    Path | None, typer.Option(help="Images that describe each class; may be training data.")
]
Adversarial = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="A file written by `attack`. May be repeated.")
]


def check_output(path: Path, *inputs: Path | None) -> None:
    """Refuse, before any long work, an output that is a folder or would overwrite an input."""
    if path.is_dir():
        raise DepthguardError(f"--out {path} is a folder: give a file name")
    if any(other is not None and other.resolve() == path.resolve() for other in inputs):
        raise DepthguardError(f"--out {path} is also an input: choose another name")

    path.parent.mkdir(parents=True, exist_ok=True)
