"""The service's log and monitor, for a guard that runs inside the user's own application."""

import hashlib
import os
import secrets
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from depthguard.data.files import Encoded
from depthguard.data.finding import find
from depthguard.data.loading import stream_readings
from depthguard.data.parts import no_images
from depthguard.data.reading import reading_counts
from depthguard.errors import DepthguardError
from depthguard.guard.guard import Guard, fitted
from depthguard.guard.verdicts import merge_readings
from depthguard.models.classifier import Classifier
from depthguard.monitor.basis import Basis
from depthguard.monitor.monitor import MonitoredVerdicts, one_for_each
from depthguard.serving.monitoring.store import LocalStore, QueryBatch
from depthguard.serving.recorder import Checked, Recorder
from depthguard.serving.settings import Settings
from depthguard.serving.submissions import Submission
from depthguard.serving.verdict_log import VerdictLog


class LoggedGuard:
    """A guard that keeps the log of ``depthguard serve``, which ``depthguard review`` reads.

    Threads may share it, and processes may share its folder. A log that cannot be written fails no check.

    Args:
        guard: A fitted guard. Assign another to ``logged.guard``, and the log and the history go on.
        folder: For verdicts, flagged images and their files, and the monitor's history.
        monitor: Also mark queries that probe the model. Processes that share the folder share their marks.
        log_mb: MiB of verdicts to keep.
        log_images_mb: MiB of flagged images and files to keep.

    Example:
        >>> logged = LoggedGuard(guard, "log/", monitor=True)
        >>> verdicts = logged.check(upload, client="alice", name="shirt.jpg")
    """

    def __init__(
        self,
        guard: Guard,
        folder: str | os.PathLike[str],
        *,
        monitor: bool = False,
        log_mb: int = Settings.log_mb,
        log_images_mb: int = Settings.log_images_mb,
    ) -> None:
        if not isinstance(guard, Guard):
            raise DepthguardError(f"got a {type(guard).__name__}: give a fitted depthguard.Guard")

        path = Path(folder).absolute()
        self.guard: Guard = guard
        self._settings = Settings(
            token=None, log=path, log_mb=log_mb, log_images_mb=log_images_mb, monitor=monitor
        )

        log = VerdictLog(path, log_mb * 2**20, log_images_mb * 2**20)
        log.open()
        self._recorder = Recorder(log, has_monitor=monitor)

        self._adopting = threading.Lock()
        self._adopted: tuple[int, object, float] | None = None  # the process, the fitted guard, and its rate
        self._checksum: str | None = None
        self._store: LocalStore | None = None
        self._adopt(guard)

    def check(
        self,
        images: Any,
        client: str | int | None = None,
        *,
        tenant: str | int | None = None,
        name: str | Sequence[str] | None = None,
        request_id: str | None = None,
    ) -> MonitoredVerdicts:
        """Give the guard's verdicts for the images of one request, and log them before it returns.

        Args:
            images: As for ``Guard.check``. Give a file's bytes, an open file or a path, and the log keeps
                the file if it is flagged.
            client: Who sent them.
            tenant: For the monitor, which compares images only within one.
            name: What the sender called the image, or one name for each.
            request_id: Your own id for the request, by which to find it in the log.

        Example:
            >>> verdicts = logged.check(upload, client=account_id)
            >>> refused = verdicts.flagged | verdicts.probing
        """
        guard = self.guard
        classifier = fitted(guard).classifier
        checksum, store = self._adopt(guard)
        client, tenant = _as_text(client, "client"), _as_text(tenant, "tenant")

        submission = _submission(images, name, classifier)
        readings = torch.from_numpy(submission.readings)
        by_reading = guard.check(readings)
        verdicts = merge_readings(by_reading, submission.counts)

        marks = None
        if store is not None:
            senders = ([client] * len(verdicts), [tenant] * len(verdicts))
            marks = store.observe(readings, QueryBatch(submission.counts, verdicts.p_value, *senders))

        shared = {"client": client, "tenant": tenant, "fpr": guard.fpr, "guard": checksum}
        checked = Checked(submission, classifier.preprocessing, by_reading, marks, shared)
        flagged = self._recorder.record(checked, str(request_id or secrets.token_hex(8)))
        if flagged:
            worst = torch.from_numpy(np.stack([item.reading for item in flagged]))
            self._recorder.add_signals(flagged, guard.check(worst, explain=True), checksum)
        self._recorder.log.flush()

        probing = np.zeros(len(verdicts), bool) if marks is None else marks.probing
        return MonitoredVerdicts(**vars(verdicts), probing=probing)

    def close(self) -> None:
        """Save the monitor's history, as the end of a ``with`` block does. Its marks are saved already.

        Example:
            >>> logged.close()
        """
        with self._adopting:
            if self._store is not None and self._adopted and self._adopted[0] == os.getpid():
                self._store.close()
            self._store = self._adopted = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _adopt(self, guard: Guard) -> tuple[str | None, LocalStore | None]:
        """The guard's checksum, and the history. A forked process starts its own: threads are not forked."""
        process, parts = os.getpid(), fitted(guard)

        with self._adopting:
            old_process, old_parts, old_rate = self._adopted or (None, None, None)
            if self._settings.monitor and process != old_process:
                self._store = LocalStore(self._settings)

            if process != old_process or parts is not old_parts or guard.fpr != old_rate:
                if self._store is not None:
                    self._store.open(Basis.of(guard))
                self._checksum = guard.describe()["checksum"]
                self._adopted = (process, parts, guard.fpr)

            return self._checksum, self._store


def _as_text(sender: Any, role: str) -> str | None:
    (one,) = one_for_each([sender], 1, role)

    return None if one is None else str(one)


def _submission(images: Any, name: str | Sequence[str] | None, classifier: Classifier) -> Submission:
    batches = []
    is_first: list[bool] = []
    sources: list[Any] = []
    for part in find(images, streaming=True):
        for readings in stream_readings(replace(part, labels=None), classifier):
            batches.append(readings.x.cpu())
            is_first += readings.is_first
        sources += part.images if isinstance(part.images, list | tuple) else [None] * len(part.images)

    if not batches:
        raise no_images()
    x = torch.cat(batches).contiguous().numpy()
    starts = np.flatnonzero(is_first)

    files = list(map(_content, sources))
    digests = [
        hashlib.sha256(file or x[start]).hexdigest() for file, start in zip(files, starts, strict=True)
    ]

    names = [name] * len(files) if isinstance(name, str) else list(map(str, name or map(_name, sources)))
    if len(names) != len(files):
        raise DepthguardError(f"{len(names)} names for {len(files)} images: give one, or one for each image")

    return Submission(x, reading_counts(is_first).tolist(), digests, names, files)


def _content(source: Any) -> bytes:
    """Empty for an image that is no file."""
    if isinstance(source, Encoded):
        return source.content

    return Path(source).read_bytes() if isinstance(source, str | os.PathLike) else b""


def _name(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else ""
