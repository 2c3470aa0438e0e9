"""The images and files that a log keeps, within their limit. It deletes only what it wrote itself.

Each file has a note in a hidden folder, which names its pool and its sender. A pool has a share of the limit
to itself, so that large uploads never push out what the model saw, and disputed images never flagged ones.
"""

import secrets
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from depthguard.atomic import private
from depthguard.data import log_files
from depthguard.numerics.noise import derive_key

PARTS = 10  # a limit is enforced each time that this fraction of it has been written

_NOTES = ".kept"
# Of the limit, by the reason for keeping. Half of each is for what the model saw, and half for the originals.
_SHARES = {"flagged": 0.6, "disputed": 0.25, "passed": 0.15}
_FAIR_SHARE = 0.25  # of a pool. A sender who holds more than this is the first to give way
_BLOCK = 4096  # what even the smallest file takes


@dataclass(frozen=True)
class Kept:
    digest: str
    reason: str  # a key of _SHARES
    sender: str | None


@dataclass(frozen=True, order=True)
class _Held:
    time: int
    size: int
    sender: str
    path: Path


class KeptFiles:
    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self._limit = limit
        self._written: dict[str, int] = {}  # to each pool, since it was last trimmed

    def make_folders(self) -> None:
        """Private, since they hold users' images and the guard's scores."""
        for name in ("", log_files.IMAGES, log_files.UPLOADS, _NOTES):
            if not (self._folder / name).is_dir():
                (self._folder / name).mkdir(mode=0o700, parents=True, exist_ok=True)

    def has_room(self, kept: Kept, size: int) -> bool:
        """A file that would push out over half of its pool is not kept."""
        return 2 * on_disk(size) <= self._pool_limit(kept.reason)

    def keep(self, kept: Kept, path: Path, content: bytes) -> None:
        self.make_folders()
        note = self._note_of(path)
        if path.exists() and not note.exists():  # someone else's
            return

        pool = f"{path.parent.name}/{kept.reason}"
        limit = self._pool_limit(kept.reason)
        size = on_disk(len(content)) + _BLOCK
        room = max(limit // PARTS, size)
        if self._written.get(pool, limit) + size > room:
            self._trim(pool, limit - room, limit)
            self._written[pool] = 0

        self._write(note, f"{pool} {derive_key(kept.sender)}".encode())
        self._write(path, content)
        self._written[pool] += size

    def _pool_limit(self, reason: str) -> int:
        return int(self._limit * _SHARES[reason] / 2)

    def _note_of(self, path: Path) -> Path:
        return self._folder / _NOTES / f"{path.parent.name}-{path.name}"

    def _write(self, path: Path, content: bytes) -> None:
        draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}.part")
        try:
            with open(draft, "xb", opener=private) as file:
                file.write(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def _trim(self, pool: str, wanted: int, limit: int) -> None:
        """The oldest go first: those of any sender with more than a fair share, and then anyone's."""
        held = sorted(self._held(pool))
        by_sender: Counter[str] = Counter()
        for file in held:
            by_sender[file.sender] += file.size
        total = by_sender.total()

        removed = set()
        for most in (_FAIR_SHARE * limit, 0):
            for file in held:
                if total > wanted and by_sender[file.sender] > most and file not in removed:
                    file.path.unlink(missing_ok=True)
                    self._note_of(file.path).unlink(missing_ok=True)

                    removed.add(file)
                    by_sender[file.sender] -= file.size
                    total -= file.size

    def _held(self, pool: str) -> list[_Held]:
        folder = pool.partition("/")[0]

        held = []
        for note in (self._folder / _NOTES).glob(f"{folder}-*"):
            with suppress(FileNotFoundError):  # another process may be trimming too
                its_pool, _, sender = note.read_text().partition(" ")
                path = self._folder / folder / note.name.removeprefix(f"{folder}-")
                if its_pool == pool:
                    size = on_disk(path.stat().st_size) if path.exists() else 0
                    held.append(_Held(note.stat().st_mtime_ns, size + _BLOCK, sender, path))

        return held


def on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK
