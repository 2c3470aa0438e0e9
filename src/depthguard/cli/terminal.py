"""Results go to standard output; progress, warnings and errors to standard error."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager

from rich.console import Console, RenderableType

from depthguard.cli.reporters import Bars, LogLines
from depthguard.errors import DepthguardWarning
from depthguard.progress import reporting_to

_WIDTH_OF_A_FILE = 160
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def say(content: RenderableType = "") -> None:
    """Print text as it is: file and class names are never read as markup."""
    width = None if sys.stdout.isatty() else _WIDTH_OF_A_FILE
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    console.print(
        as_text(content) if isinstance(content, str) else content, soft_wrap=isinstance(content, str)
    )


def complain(message: str) -> None:
    print(as_text(" ".join(message.splitlines())), file=sys.stderr)


def as_text(text: str) -> str:
    """A name from an archive or a sender may hold codes that a terminal would obey."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


@contextmanager
def reporting() -> Iterator[None]:
    """Show progress, and each warning as one line."""
    console = Console(stderr=True)
    reporter = Bars(console) if console.is_terminal else LogLines()

    with warnings.catch_warnings(), closing(reporter), reporting_to(reporter):
        warnings.simplefilter("default", DepthguardWarning)
        warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
        yield
