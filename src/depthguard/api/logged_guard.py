"""The service's log and monitor, for a guard that runs inside the user's own application."""

import os
import secrets
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from depthguard.api.guard import Guard, fitted
from depthguard.api.monitor import MonitoredVerdicts, one_for_each
from depthguard.data import log_files
from depthguard.data.batch import Batch
from depthguard.data.loading import stream_batches
from depthguard.errors import DepthguardError
from depthguard.monitor.basis import Basis
from depthguard.monitor.settings import MonitorSettings
from depthguard.monitor.store import LocalStore
from depthguard.pipeline.check import check
from depthguard.pipeline.log import VerdictLog
from depthguard.pipeline.recorder import Recorder, flagged_in, with_digests

Name = str | os.PathLike[str]


class LoggedGuard:
    """A guard that keeps the log of ``depthguard serve``, which ``depthguard review`` reads.

    Threads may share it, and processes may share its folder. A log that cannot be written fails no check.

    Args:
        guard: A fitted guard. Assign another to ``logged.guard``, and the log and the history go on.
        folder: For verdicts, flagged images and their files, and the monitor's history.
        monitor: Also mark queries that probe the model. Processes that share the folder share their marks.
        log_mb: MiB of verdicts to keep.
        log_images_mb: MiB of images and files to keep: the flagged, the disputed, and a sample of the rest.
        log_originals: False keeps only what the model saw, and no file as it was sent.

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
        log_mb: int = log_files.USUAL_MB,
        log_images_mb: int = log_files.USUAL_MB,
        log_originals: bool = True,
    ) -> None:
        if not isinstance(guard, Guard):
            raise DepthguardError(f"got a {type(guard).__name__}: give a fitted depthguard.Guard")

        self.guard: Guard = guard
        self._folder = Path(folder).absolute()
        self._has_monitor = monitor

        log = VerdictLog(self._folder, log_mb, log_images_mb)
        log.open()
        self._recorder = Recorder(log, has_monitor=monitor, originals=log_originals)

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
        name: Name | Sequence[Name] | None = None,
        request_id: str | None = None,
    ) -> MonitoredVerdicts:
        """Give the guard's verdicts for the images of one request, and log them before it returns.

        Args:
            images: As for ``Guard.check``. Give a file's bytes, an open file or a path, and the log keeps
                the file with the image.
            client: Who sent them.
            tenant: For the monitor, which compares images only within one.
            name: What the sender called the image, or one name for each.
            request_id: Your own id for the request, by which to find it in the log.

        Example:
            >>> verdicts = logged.check(upload, client=account_id)
            >>> refused = verdicts.flagged | verdicts.probing
        """
        guard = self.guard
        parts = fitted(guard)
        checksum, store = self._adopt(guard)

        batch = _named(with_digests(Batch.join(stream_batches(images, parts.classifier))), name).as_request(
            client=_as_text(client, "client"),
            tenant=_as_text(tenant, "tenant"),
            request_id=str(request_id or secrets.token_hex(8)),
        )
        checked = check(
            parts,
            batch,
            parts.checked_rate(guard.fpr),
            monitor=store.observe if store else None,
            log=partial(self._recorder.record, parts, checksum),
        )

        if flagged := flagged_in(checked):
            self._recorder.explain(parts, checksum, flagged)
        self._recorder.log.flush()

        probing = np.zeros(len(checked.verdicts), bool) if checked.marks is None else checked.marks.probing
        return MonitoredVerdicts(**vars(checked.verdicts), probing=probing)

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
            if self._has_monitor and process != old_process:
                self._store = LocalStore(MonitorSettings(), self._folder / log_files.HISTORY)

            if process != old_process or parts is not old_parts or guard.fpr != old_rate:
                if self._store is not None:
                    self._store.open(Basis.of(parts))
                self._checksum = guard.describe()["checksum"]
                self._adopted = (process, parts, guard.fpr)

            return self._checksum, self._store


def _as_text(sender: Any, role: str) -> str | None:
    (one,) = one_for_each([sender], 1, role)

    return None if one is None else str(one)


def _named(batch: Batch, name: Name | Sequence[Name] | None) -> Batch:
    inputs = batch.inputs
    names = (
        [name] * len(inputs)
        if isinstance(name, str | os.PathLike)
        else name or [one.name or "" for one in inputs]
    )
    if len(names) != len(inputs):
        raise DepthguardError(f"{len(names)} names for {len(inputs)} images: give one, or one for each image")

    return replace(
        batch, inputs=[replace(one, name=str(own)) for one, own in zip(inputs, names, strict=True)]
    )
