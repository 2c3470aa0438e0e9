"""Writing a file so that a failure leaves the old one whole, and so that only its owner can read it."""

import os
import secrets
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from depthguard.errors import DepthguardError


@contextmanager
def replacing(path: str | os.PathLike[str], *, keep_access: bool = False) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of ``path`` once the block has ended without an error.

    With ``keep_access``, it gets the owner and the mode of the file that it replaces.
    """
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise DepthguardError(f"{path} is not a plain file: give a file's name")
    target.parent.mkdir(parents=True, exist_ok=True)

    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with open(draft, "xb", opener=private) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

        if keep_access and target.exists():
            _copy_access(target.stat(), draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def private(name: str, flags: int) -> int:
    """An opener for ``open``. A file that it makes or empties can be read by its owner alone."""
    descriptor = os.open(name, flags, 0o600)
    if flags & os.O_TRUNC and Path(name).is_file():
        with suppress(PermissionError):  # it is someone else's
            Path(name).chmod(0o600)

    return descriptor


def refuse_another_kind(path: Path, kind: str, is_of_that_kind: Callable[[Path], bool]) -> None:
    """Call this before any long work. An output may replace only an empty file, or one of its own kind."""
    if not path.is_file() or not path.stat().st_size:
        return

    try:
        if is_of_that_kind(path):
            return
    except Exception:  # each library has its own errors for a foreign file
        pass

    raise DepthguardError(f"{path} exists, and is not {kind}: choose another --out, or delete it first")


def starts_with_text(path: Path, text: str) -> bool:
    """Whether the text is in the file's first few lines."""
    with path.open("rb") as file:
        return text.encode() in file.read(1024)


def _copy_access(old: os.stat_result, path: Path) -> None:
    """Only root can give a file away, and only a member can give it to a group."""
    if hasattr(os, "chown"):
        for owner in (-1, old.st_uid):
            with suppress(PermissionError):
                os.chown(path, owner, old.st_gid)

    has_its_group = path.stat().st_gid == old.st_gid
    path.chmod(stat.S_IMODE(old.st_mode) & ~(0 if has_its_group else stat.S_IRWXG))
