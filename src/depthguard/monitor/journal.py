"""The file that keeps a service's history, and the journal of new marks beside it.

The history is large, and is written every few minutes. A new mark is written at once, as a small history file
in the journal. So it outlasts a kill, and reaches any other service that has the same file.
"""

import errno
import secrets
import time
from contextlib import suppress
from pathlib import Path

from depthguard.atomic import replacing
from depthguard.errors import DepthguardError

_FULL_DISK = (errno.ENOSPC, errno.EDQUOT)  # which must not keep the service from starting
_JOURNAL_SECONDS = 600  # by then, whoever wrote an entry has saved it in the history itself


class HistoryFile:
    def __init__(self, path: Path) -> None:
        if path.is_dir():
            raise DepthguardError(f"the history {path} is a folder: give a file name")

        self.path = path.resolve()
        self._journal = self.path.with_name(f".{self.path.name}.marks")
        self._known: set[Path] = set()
        self._version = self._current_version()

        try:
            for folder in (self.path.parent, self._journal):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            if error.errno not in _FULL_DISK:
                raise DepthguardError(
                    f"cannot keep the history in {path} ({error.strerror}): give a file that you can write"
                ) from error

    def add_marks(self, content: bytes) -> None:
        entry = self._journal / f"{secrets.token_hex(8)}.safetensors"
        self._known.add(entry)

        with replacing(entry) as file:
            file.write(content)

    def unread_marks(self) -> set[Path]:
        entries = set(self._journal.glob("*.safetensors"))
        unread = entries - self._known
        self._known = entries

        # While this service was idle, another may have moved entries from the journal into the history.
        if (version := self._current_version()) != self._version:
            self._version = version
            unread |= {self.path} if version else set()

        return unread

    def save(self, content: bytes) -> None:
        """``content`` holds all the marks that were read."""
        with replacing(self.path) as file:
            file.write(content)
        self._version = self._current_version()

        for entry in list(self._known):
            with suppress(OSError):
                if entry.stat().st_mtime < time.time() - _JOURNAL_SECONDS:
                    entry.unlink()

    def _current_version(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = self.path.stat()
            return status.st_ino, status.st_mtime_ns

        return None
