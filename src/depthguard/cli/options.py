"""Options that several commands share. Those that name a model are in ``model_options.py``."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from depthguard.atomic import refuse_another_kind
from depthguard.errors import DepthguardError

GuardFile = Annotated[Path, typer.Argument(metavar="GUARD", help="A guard file written by `fit`.")]
Seed = Annotated[int, typer.Option(help="The same seed and data give the same result.")]
Float = Annotated[bool, typer.Option("--float", help="Keep float pixels, as the papers do, not 8-bit ones.")]
Reference = Annotated[
    Path | None, typer.Option(help="Images that describe each class; may be training data.")
]
Protect = Annotated[
    list[str] | None,
    typer.Option(metavar="CLASS", help="A class that attackers want to get out of. May be repeated."),
]
Cutoff = Annotated[
    float | None,
    typer.Option(metavar="P", help="The answer is a protected class when their probabilities sum to this."),
]
Honest = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FOLDER", help="Honest traffic of one kind, to count false alarms on. May be repeated."
    ),
]
Adversarial = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="A file written by `attack`, or a folder of attacks. May be repeated."),
]


def by_name(paths: list[Path] | None, part: str = "name") -> dict[str, Path]:
    """Each under its ``name`` or ``stem``, or if two would share that, under its whole path."""
    paths = paths or []
    names = [getattr(path.resolve() if not path.name else path, part) for path in paths]

    return dict(zip(names if len(set(names)) == len(names) else map(str, paths), paths, strict=True))


def check_output(
    path: Path, kind: str, is_of_that_kind: Callable[[Path], bool], *inputs: Path | None
) -> None:
    """Refuse, before any long work, an output that is a folder, an input, or a file of another kind."""
    if path.is_dir():
        raise DepthguardError(f"--out {path} is a folder: give a file name")
    if any(other is not None and _are_one_file(path, other) for other in inputs):
        raise DepthguardError(f"--out {path} is also an input: choose another name")
    refuse_another_kind(path, kind, is_of_that_kind)

    path.parent.mkdir(parents=True, exist_ok=True)


def check_guard_output(path: Path, *inputs: Path | None) -> None:
    from depthguard.guard.file.stored import GUARD_FILE

    check_output(path, "a guard", GUARD_FILE.holds, *inputs)


def _are_one_file(a: Path, b: Path) -> bool:
    return a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve()
