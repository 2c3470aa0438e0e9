"""Results go to standard output; progress, warnings and errors to standard error."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import Progress

from depthguard.errors import DepthguardWarning
from depthguard.progress import reporting_to


def say(content: RenderableType = "") -> None:
    """Print text as it is: file and class names are never read as markup."""
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 160)
    console.print(content, soft_wrap=isinstance(content, str))


def complain(message: str) -> None:
    print(" ".join(message.splitlines()), file=sys.stderr)


@contextmanager
def reporting() -> Iterator[None]:
    """Show progress bars on a terminal, and each warning as one line."""
    console = Console(stderr=True)
    bars = Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)

    def listener(items: Iterable[Any], description: str, total: int | None) -> Iterator[Any]:
        if console.is_terminal:
            bars.start()
        task = bars.add_task(description, total=total)
        try:
            for item in items:
                yield item
                bars.advance(task)
        finally:
            bars.remove_task(task)
            if console.is_terminal and not bars.tasks:
                bars.stop()

    with warnings.catch_warnings(), reporting_to(listener):
        warnings.simplefilter("default", DepthguardWarning)
        warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
        try:
            yield
        finally:
            if bars.live.is_started:
                bars.stop()
