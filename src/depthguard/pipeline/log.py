"""The log of verdicts and flagged images. What is added waits in memory for the next flush."""

import json
import logging
import secrets
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from depthguard.atomic import private
from depthguard.data import log_files
from depthguard.errors import DepthguardError, first_line
from depthguard.guard.rows import Cells

_MOST_LINES = 50_000  # that wait for the disk
_MOST_IMAGE_BYTES = 2**27  # likewise
_LINGER_SECONDS = 0.02  # so that one write takes the lines of a batch
_CLOSING_SECONDS = 10
_COMPLAINT_SECONDS = 60
_SETTLED_SECONDS = 2  # a file that is older than this is not in the middle of a write

_PARTS = 10  # a limit is enforced each time that this fraction of it has been written
_LARGEST_SEGMENT = 2**26
_LINES_IN_A_WRITE = 64
_BLOCK = 4096  # what even the smallest file takes
_LONGEST_LINE = 2**16

_log = logging.getLogger("depthguard")


class VerdictLog:
    """Several processes may share a folder. The limits are in bytes, and the oldest files go first."""

    def __init__(self, folder: Path, line_limit: int, image_limit: int) -> None:
        self.dropped: Counter[str] = Counter(lines=0, images=0)

        self._folder = folder
        self._line_limit = line_limit
        self._image_limit = image_limit

        self._lines: deque[Cells] = deque()
        self._images: deque[tuple[str, np.ndarray, bool]] = deque()
        self._uploads: deque[tuple[Path, bytes]] = deque()
        self._signals: deque[tuple[str, Cells]] = deque(maxlen=_MOST_LINES)
        self._flushing = threading.Lock()
        self._wake = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._work, name="depthguard-log", daemon=True)

        self._segment: Path | None = None
        self._segment_bytes = 0
        self._image_bytes = image_limit  # written since the last trim; the first image causes one
        self._complained_at = -np.inf

    def open(self) -> None:
        try:
            self._make_folders()
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            if not self._folder.is_dir() or isinstance(error, PermissionError):
                raise DepthguardError(
                    f"cannot log to {self._folder} ({error.strerror}): give a folder that you can write"
                ) from error
            self._complain(error)  # a disk that is full must not keep the service from starting

        for path in log_files.segments(self._folder):
            with suppress(OSError):
                _cut_torn_line(path)

    def start_flushing(self) -> None:
        """From a thread of its own, until ``close``, so that the disk never delays an answer."""
        self._thread.start()

    def close(self) -> None:
        self._is_closing = True
        self._wake.set()
        self._thread.join(_CLOSING_SECONDS)

    def add_line(self, line: Cells) -> None:
        if len(self._lines) >= _MOST_LINES:
            self.dropped["lines"] += 1
            return

        self._lines.append(line)
        self._notify()

    def add_image(self, digest: str, image: np.ndarray, *, may_be_png: bool) -> None:
        """``image`` is float C×H×W."""
        if len(self._images) * image.nbytes >= _MOST_IMAGE_BYTES:
            self.dropped["images"] += 1
            return

        self._images.append((digest, image, may_be_png))
        self._notify()

    def add_upload(self, digest: str, content: bytes, name: str) -> None:
        """A file that would push out more than a tenth of the others is not kept."""
        waiting = sum(len(content) for _, content in self._uploads.copy())
        if waiting >= _MOST_IMAGE_BYTES or len(content) > self._image_limit // _PARTS:
            self.dropped["images"] += 1
            return

        self._uploads.append((log_files.upload_path(self._folder, digest, name), content))
        self._notify()

    def add_signals(self, digest: str, record: Cells) -> None:
        self._signals.append((digest, record))
        self._notify()

    def flush(self) -> None:
        with self._flushing:
            self._write_lines()
            for _ in range(len(self._images)):
                digest, image, may_be_png = self._images.popleft()
                with self._surviving("images", 1):
                    suffix, content = _encoded(image, may_be_png)
                    self._keep(log_files.image_path(self._folder, digest, suffix), content)
                self._write_lines()

            for _ in range(len(self._uploads)):
                with self._surviving("images", 1):
                    self._keep(*self._uploads.popleft())
                self._write_lines()

            for _ in range(len(self._signals)):
                digest, record = self._signals.popleft()
                with self._surviving("images", 0):
                    self._keep(
                        log_files.image_path(self._folder, digest, ".json"), json.dumps(record).encode()
                    )

    def _notify(self) -> None:
        if not self._wake.is_set():
            self._wake.set()

    def _work(self) -> None:
        while self._lines or self._images or self._uploads or self._signals or not self._is_closing:
            self._wake.wait()
            time.sleep(_LINGER_SECONDS)
            if not self._is_closing:
                self._wake.clear()
            if self._is_closing:  # close() may have come just before the line above
                self._wake.set()

            self.flush()

    def _write_lines(self) -> None:
        while self._lines:
            lines = [self._lines.popleft() for _ in range(min(len(self._lines), _LINES_IN_A_WRITE))]
            with self._surviving("lines", len(lines)):
                self._append("".join(json.dumps(line) + "\n" for line in lines).encode())

    def _append(self, text: bytes) -> None:
        segment_limit = min(self._line_limit // _PARTS, _LARGEST_SEGMENT)
        if self._segment is None or self._segment_bytes + len(text) > segment_limit:
            _trim(log_files.segments(self._folder), self._line_limit - segment_limit)

            stamp = f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{secrets.token_hex(2)}"
            self._segment = self._folder / log_files.SEGMENTS.replace("*", stamp)
            self._segment_bytes = 0

        # Opened each time, since an operator may move or remove the file.
        self._make_folders()
        with open(self._segment, "ab", buffering=0, opener=private) as file:
            end = file.tell()
            try:
                if file.write(text) != len(text):
                    raise OSError("the disk took only part of a write")
            except OSError:
                file.truncate(end)
                raise

        self._segment_bytes += len(text)

    def _keep(self, path: Path, content: bytes) -> None:
        size = _on_disk(len(content))
        if size > self._image_limit:
            raise OSError("an image is larger than the limit for all")

        self._make_folders()
        room = max(self._image_limit // _PARTS, size)
        if self._image_bytes + size > room:
            _trim(log_files.kept_files(self._folder), self._image_limit - room)
            self._image_bytes = 0

        draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}.part")
        try:
            with open(draft, "xb", opener=private) as file:
                file.write(content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

        self._image_bytes += size

    def _make_folders(self) -> None:
        """Private, since they hold users' images and the guard's scores."""
        for kept in (self._folder / log_files.IMAGES, self._folder / log_files.UPLOADS):
            if not kept.is_dir():
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                kept.mkdir(mode=0o700, exist_ok=True)

    @contextmanager
    def _surviving(self, kind: str, count: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.dropped[kind] += count
            self._complain(error)

    def _complain(self, error: Exception) -> None:
        if time.monotonic() - self._complained_at > _COMPLAINT_SECONDS:
            self._complained_at = time.monotonic()
            _log.error("cannot write to the log in %s (%s): answers go on", self._folder, first_line(error))


def _encoded(image: np.ndarray, may_be_png: bool) -> tuple[str, bytes]:
    """A suffix and a file that `scan` reads as these very values."""
    levels = np.rint(image * 255).astype(np.uint8)
    is_8_bit = np.array_equal(levels / np.float32(255), image)

    file = BytesIO()
    if may_be_png and is_8_bit and len(image) in (1, 3):
        pixels = levels[0] if len(image) == 1 else levels.transpose(1, 2, 0)
        Image.fromarray(pixels).save(file, "PNG", compress_level=1)
        return ".png", file.getvalue()

    np.save(file, image[None])
    return ".npy", file.getvalue()


def _trim(paths: Iterable[Path], limit: int) -> None:
    """Keep the newest files that fit."""
    files = []
    for path in paths:
        with suppress(FileNotFoundError):
            facts = path.stat()
            files.append((facts.st_mtime_ns, _on_disk(facts.st_size), path))

    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > limit:
            path.unlink(missing_ok=True)


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _cut_torn_line(path: Path) -> None:
    """A kill or a power cut can stop a write between two pages."""
    facts = path.stat()
    if time.time() - facts.st_mtime < _SETTLED_SECONDS:
        return

    with path.open("r+b") as file:
        start = file.seek(max(facts.st_size - _LONGEST_LINE, 0))
        end = start + file.read().rfind(b"\n") + 1
        if end < facts.st_size:
            file.truncate(end)
