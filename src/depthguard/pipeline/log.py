"""The log of verdicts and flagged images. What is added waits in memory for the next flush."""

import json
import logging
import secrets
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from io import BytesIO
from numbers import Integral
from pathlib import Path

import numpy as np
from PIL import Image

from depthguard.atomic import private
from depthguard.data import log_files
from depthguard.errors import DepthguardError, first_line
from depthguard.pipeline.kept_files import PARTS, Kept, KeptFiles, on_disk
from depthguard.pipeline.rows import Cells

_MOST_LINES = 50_000  # that wait for the disk
_MOST_IMAGE_BYTES = 2**27  # likewise
_LINGER_SECONDS = 0.02  # so that one write takes the lines of a batch
_CLOSING_SECONDS = 10
_COMPLAINT_SECONDS = 60
_SETTLED_SECONDS = 2  # a file that is older than this is not in the middle of a write

_LARGEST_SEGMENT = 2**26
_LINES_IN_A_WRITE = 64
_LONGEST_LINE = 2**16

_log = logging.getLogger("depthguard")


class VerdictLog:
    """Several processes may share a folder. The oldest files go first."""

    def __init__(self, folder: Path, log_mb: int, log_images_mb: int) -> None:
        for name, value in (("log_mb", log_mb), ("log_images_mb", log_images_mb)):
            if not isinstance(value, Integral) or value < 1:
                raise DepthguardError(f"{name}={value!r}: give a whole number from 1 up")

        self.dropped: Counter[str] = Counter(lines=0, images=0)

        self._folder = folder
        self._line_limit = log_mb * 2**20
        self._kept = KeptFiles(folder, log_images_mb * 2**20)

        self._lines: deque[Cells] = deque()
        # With the bytes that each holds meanwhile, and a function that gives its path and content.
        self._files: deque[tuple[Kept, int, Callable[[], tuple[Path, bytes]]]] = deque()
        self._flushing = threading.Lock()
        self._wake = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._work, name="depthguard-log", daemon=True)

        self._segment: Path | None = None
        self._segment_bytes = 0
        self._complained_at = -np.inf

    def open(self) -> None:
        try:
            self._kept.make_folders()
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

    def add_image(self, kept: Kept, image: np.ndarray, *, may_be_png: bool) -> None:
        """``image`` is float C×H×W."""

        def file() -> tuple[Path, bytes]:
            suffix, content = _encoded(image, may_be_png)
            return log_files.image_path(self._folder, kept.digest, suffix), content

        self._add_file(kept, image.nbytes, file)

    def add_upload(self, kept: Kept, content: bytes, name: str) -> None:
        path = log_files.upload_path(self._folder, kept.digest, name)
        self._add_file(kept, len(content), lambda: (path, content), most_waiting=_MOST_IMAGE_BYTES // 2)

    def add_signals(self, kept: Kept, record: Cells) -> None:
        content = json.dumps(record).encode()
        path = log_files.image_path(self._folder, kept.digest, ".json")
        self._add_file(kept, len(content), lambda: (path, content))

    def flush(self) -> None:
        with self._flushing:
            self._write_lines()

            for _ in range(len(self._files)):
                kept, _, file = self._files.popleft()
                with self._surviving("images", 1):
                    path, content = file()
                    if self._kept.has_room(kept, len(content)):
                        self._kept.keep(kept, path, content)
                    else:
                        self.dropped["images"] += 1
                self._write_lines()

    def _add_file(
        self, kept: Kept, size: int, file: Callable[[], tuple[Path, bytes]], most_waiting: int | None = None
    ) -> None:
        """Originals may fill only a part of the queue, which leaves room for what the model saw."""
        if sum(waiting for _, waiting, _ in self._files.copy()) >= (most_waiting or _MOST_IMAGE_BYTES):
            self.dropped["images"] += 1
            return

        self._files.append((kept, size, file))
        self._notify()

    def _notify(self) -> None:
        if not self._wake.is_set():
            self._wake.set()

    def _work(self) -> None:
        while self._lines or self._files or not self._is_closing:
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
        segment_limit = min(self._line_limit // PARTS, _LARGEST_SEGMENT)
        if self._segment is None or self._segment_bytes + len(text) > segment_limit:
            _trim(log_files.segments(self._folder), self._line_limit - segment_limit)

            stamp = f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{secrets.token_hex(2)}"
            self._segment = self._folder / log_files.SEGMENTS.replace("*", stamp)
            self._segment_bytes = 0

        # Opened each time, since an operator may move or remove the file.
        self._kept.make_folders()
        with open(self._segment, "ab", buffering=0, opener=private) as file:
            end = file.tell()
            try:
                if file.write(text) != len(text):
                    raise OSError("the disk took only part of a write")
            except OSError:
                file.truncate(end)
                raise

        self._segment_bytes += len(text)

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
            files.append((facts.st_mtime_ns, on_disk(facts.st_size), path))

    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > limit:
            path.unlink(missing_ok=True)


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
