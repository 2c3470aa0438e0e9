"""Where the service's history lives: in memory, and from time to time in a file."""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from depthguard.errors import DepthguardError, first_line
from depthguard.monitor.basis import Basis
from depthguard.monitor.history import History
from depthguard.monitor.marks import LINKS, Marks
from depthguard.monitor.settings import MonitorSettings
from depthguard.monitor.signatures import Signatures, Signer
from depthguard.serving.monitoring.history_file import HistoryFile
from depthguard.serving.settings import Settings

_SAVE_SECONDS = 300
_CLOSING_SECONDS = 15

_log = logging.getLogger("depthguard")


@dataclass(frozen=True)
class QueryBatch:
    """An entry for each image."""

    counts: Sequence[int]  # of readings
    p_values: np.ndarray
    clients: Sequence[str | None]
    tenants: Sequence[str | None]


class Store(Protocol):
    """Any call may block or raise."""

    patience: float  # the seconds that an answer may wait for its marks

    def open(self, basis: Basis) -> object:
        """Call this for the first guard, and again for each one after it."""

    def observe(self, readings: Tensor, queries: QueryBatch) -> Marks: ...

    def counts(self) -> dict[str, int]: ...

    def close(self) -> None: ...


class LocalStore:
    """A history in this process. Its own thread writes the file, so only a new mark waits for the disk."""

    # Only a lack of processor time makes it slow, and a sender must not escape it by causing that.
    patience = 5.0

    _history: History

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

        self._is_open = False
        self._file: HistoryFile | None = None
        self._in_journal: set[int] = set()  # marked clusters and clients, since the last save
        self._is_saved = True
        self._using = threading.Lock()
        self._writing = threading.Lock()
        self._closing = threading.Event()
        self._saver = threading.Thread(target=self._keep_saving, name="depthguard-history", daemon=True)

    def open(self, basis: Basis) -> Signer:
        with self._using:
            if self._is_open:
                self._history.adopt(basis)
            else:
                self._start(basis)

            return self._history.signer

    def resize(self, basis: Basis, limits: MonitorSettings) -> None:
        """For a store that outlives the settings that it was made with."""
        with self._using:
            if limits != self._history.settings:
                with TemporaryDirectory() as folder:
                    self._history.save(Path(folder, "history"))
                    self._history = History.load(Path(folder, "history"), basis, limits)

    def observe(self, readings: Tensor, queries: QueryBatch) -> Marks:
        return self.observe_signed(self._history.signer.sign(readings), queries)

    def observe_signed(self, signatures: Signatures, queries: QueryBatch) -> Marks:
        with self._using:
            self._read_journal()
            self._is_saved = False
            marks = _observe(self._history, signatures, queries)
            self._write_journal(marks)

            return marks

    def counts(self) -> dict[str, int]:
        with self._using:
            return self._history.counts()

    def save(self) -> None:
        with self._writing:
            if self._file is None or self._is_saved:
                return

            with self._using:
                self._read_journal()
                content = self._history.to_bytes()
                self._is_saved = True
                self._in_journal.clear()

            try:
                self._file.save(content)
            except OSError as error:
                self._is_saved = False
                _log.error("cannot save the monitor's history to %s (%s)", self._file.path, first_line(error))

    def close(self) -> None:
        self._closing.set()
        if self._file is not None:
            self._saver.join(_CLOSING_SECONDS)

    def _start(self, basis: Basis) -> None:
        limits = self._settings.history_limits
        file = HistoryFile.of(self._settings)

        self._history = History(basis, limits)
        if file is not None and file.path.exists():
            self._history.restore(file.path)
        elif file is not None:
            with suppress(OSError):  # it settles the key, for any service that joins
                file.save(self._history.to_bytes())

        _warm_up(History(basis, limits))
        self._is_open = True
        self._file = file
        if file is not None:
            self._read_journal()
            self._saver.start()

    def _read_journal(self) -> None:
        for entry in self._file.unread_marks() if self._file else ():
            try:
                self._history.add_marks(entry)
            except DepthguardError as error:
                _log.error("%s", error)

    def _write_journal(self, marks: Marks) -> None:
        """Before the answer goes out, so that no sender has met a mark that a kill would lose."""
        if self._file is None or not marks.probing.any():
            return

        clusters = set(marks.cluster[marks.test == LINKS].tolist()) - self._in_journal
        clients = self._history.marked_clients - self._in_journal
        if not clusters and not clients:
            return

        self._in_journal.update(clusters, clients)
        try:
            self._file.add_marks(self._history.marks_to_bytes(clusters))
        except OSError as error:
            _log.error("cannot save a mark beside %s (%s)", self._file.path, first_line(error))

    def _keep_saving(self) -> None:
        while not self._closing.wait(_SAVE_SECONDS):
            self.save()

        self.save()


def _observe(history: History, signatures: Signatures, queries: QueryBatch) -> Marks:
    return history.observe(
        signatures, queries.p_values, queries.clients, tenants=queries.tenants, counts=queries.counts
    )


def _warm_up(spare: History) -> None:
    """The first search compiles kernels."""
    images = torch.linspace(0, 1, 3 * 32 * 32).reshape(3, 1, 32, 32)
    _observe(spare, spare.signer.sign(images), QueryBatch([3], np.ones(1), ["client"], [None]))
