"""``depthguard scan``: a verdict for each image."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from depthguard.cli.model_options import ModelFlags, takes_model
from depthguard.cli.options import GuardFile, check_output
from depthguard.cli.terminal import complain
from depthguard.errors import DepthguardError

if TYPE_CHECKING:
    from depthguard.api.guard import Guard
    from depthguard.scan.resume import Tally
    from depthguard.scan.run import Scan

_SIGPIPE = 13  # Windows has no name for it


class ScanCommand(TyperCommand):
    """Lets ``--ray`` stand without a value, which typer cannot declare."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = []
        for word, following in pairwise([*args, ""]):
            stands_alone = word == "--ray" and not _is_address(following)
            words.append("--ray=" if stands_alone else word)

        return super().parse_args(ctx, words)


def _is_address(word: str) -> bool:
    if word in ("auto", "local"):
        return True

    return ":" in word and not word.startswith("-") and not Path(word).exists()


@takes_model
def scan(
    model: ModelFlags,
    guard_file: GuardFile,
    inputs: Annotated[
        list[Path],
        typer.Argument(metavar="INPUT...", help="Images, folders, archives, tables, NumPy or Parquet."),
    ],
    fpr: Annotated[float | None, typer.Option(help="Another false-alarm rate than the guard's.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="A .csv, .jsonl or .parquet file. Without it, CSV is printed.")
    ] = None,
    names: Annotated[
        bool | None,
        typer.Option(
            "--names/--no-names",
            help="Add class_name. By default it is added, if known, except to CSV in a file or a pipe.",
        ),
    ] = None,
    explain: Annotated[bool, typer.Option("--explain", help="Add what each signal gave the score.")] = False,
    monitor: Annotated[
        bool, typer.Option("--monitor", help="Mark probing, taking the inputs as queries in their order.")
    ] = False,
    client_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="For --monitor: the tables' column that names clients.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on after the rows that --out holds.")] = False,
    ray: Annotated[
        str | None, typer.Option(metavar="[ADDRESS]", help="Share the work over Ray, here or on a cluster.")
    ] = None,
) -> None:
    """Give a verdict for each image. Exits with 1 if some could not be read."""
    from depthguard.scan.clients import is_table
    from depthguard.scan.formats import could_be_a_scan, output_format
    from depthguard.scan.output import choose_layout
    from depthguard.scan.run import RayWorkers, prepare_scan

    if out is not None:
        output_format(out)  # a wrong suffix is refused before the guard loads
        check_output(out, "a scan's output", could_be_a_scan, *inputs, guard_file, *model.files)
    elif resume:
        raise DepthguardError("--resume needs the file to go on with: give --out")

    if client_column is not None and not monitor:
        raise DepthguardError("--client-column is for the monitor: add --monitor")
    if client_column is not None and not any(map(is_table, inputs)):
        raise DepthguardError("--client-column needs a table among the inputs: give a CSV or Parquet file")

    workers = None
    if ray is not None:
        load_guard = partial(_load_guard, model, guard_file.resolve(), fpr)
        workers = RayWorkers(ray or None, load_guard, gpu=model.device.startswith("cuda"))
        model = replace(model, device="cpu")  # only the workers need the device

    guard = _load_guard(model, guard_file, fpr)
    layout = choose_layout(
        guard, out, names=names, explain=explain, monitor=monitor, client_column=client_column
    )

    with _stopping_cleanly(out), prepare_scan(guard, inputs, out, layout, resume=resume) as prepared:
        tally = prepared.run(workers)

    complain(_summary(prepared, tally, names))
    failure = tally.first_failure
    if failure is not None:
        complain(f"{tally.failed} could not be read. The first is {failure.input}: {failure.error}")
        raise typer.Exit(1)


class _Terminated(KeyboardInterrupt):
    """Raised with a signal's number, so that the output is closed as it is for Ctrl-C."""


@contextmanager
def _stopping_cleanly(out: Path | None) -> Iterator[None]:
    """End on a signal or a closed pipe with the status that a shell gives them, and with no traceback."""
    try:
        with _raising_on_signals():
            yield
    except KeyboardInterrupt as stop:
        complain("Interrupted." + (f" Run this again with --resume to go on with {out}." if out else ""))
        number = stop.args[0] if isinstance(stop, _Terminated) else signal.SIGINT
        raise typer.Exit(128 + number) from None
    except BrokenPipeError:
        raise typer.Exit(128 + _SIGPIPE) from None
    finally:
        _drop_unwritable_output()


@contextmanager
def _raising_on_signals() -> Iterator[None]:
    """A signal that is ignored, as under nohup, or that a calling program handles, is left alone."""
    numbers = []
    if threading.current_thread() is threading.main_thread():
        ending = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
        numbers = [number for number in ending if signal.getsignal(number) == signal.SIG_DFL]

    def handle_with(handler: Any) -> None:
        for number in numbers:
            signal.signal(number, handler)

    def stop(number: int, _: object) -> None:
        handle_with(signal.SIG_IGN)  # a second signal must not cut the closing short
        raise _Terminated(number)

    handle_with(stop)
    try:
        yield
    finally:
        handle_with(signal.SIG_DFL)


def _drop_unwritable_output() -> None:
    """Python flushes standard output as it exits, and would report the same failure again."""
    try:
        sys.stdout.flush()
    except OSError:
        with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def _load_guard(model: ModelFlags, path: Path, fpr: float | None) -> "Guard":
    from depthguard.api.guard import fitted

    guard = model.guard(path)
    if fpr is not None:
        guard.fpr = fitted(guard).checked_rate(fpr)

    return guard


def _summary(scan: "Scan", tally: "Tally", names: bool | None) -> str:
    notes = [f"Scanned {tally.rows - tally.failed}, flagged {tally.flagged} at --fpr {scan.guard.fpr:g}"]
    if tally.disputed:
        notes.append(f"disputed {tally.disputed}")
    if scan.layout.marks:
        notes.append(f"marked {tally.probing} as probing")
    if scan.done.tally.rows:
        notes.append(f"kept {scan.done.tally.rows} earlier rows")
    if scan.inputs.strays.count:
        notes.append(str(scan.inputs.strays))
    if names is None and scan.guard.classifier.classes and not scan.layout.names:
        notes.append("--names adds class names")

    return "; ".join(notes) + (f". Wrote {scan.out}." if scan.out else ".")
