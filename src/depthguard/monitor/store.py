"""Where the history of a running service or application lives: in memory, and from time to time in a file."""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from depthguard.data.batch import Batch, Input
from depthguard.errors import DepthguardError, first_line
from depthguard.monitor.basis import Basis
from depthguard.monitor.history import History
from depthguard.monitor.journal import HistoryFile
from depthguard.monitor.marks import LINKS, Marks
from depthguard.monitor.settings import MonitorSettings
from depthguard.monitor.signatures import Signatures, Signer

_SAVE_SECONDS = 300
_CLOSING_SECONDS = 15

_log = logging.getLogger("depthguard")


class LocalStore:
    """A history in this process. Its own thread writes the file, so only a new mark waits for the disk."""

    # Only a lack of processor time makes it slow, and a sender must not escape it by causing that.
    patience = 5.0

    _history: History

    def __init__(self, limits: MonitorSettings, path: Path | None) -> None:
        self._limits = limits
        self._path = path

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

    def observe(self, batch: Batch, p_values: np.ndarray) -> Marks:
        return self.observe_signed(self._history.signer.sign(batch.pixels), batch.inputs, p_values)

    def observe_signed(self, signatures: Signatures, inputs: Sequence[Input], p_values: np.ndarray) -> Marks:
        with self._using:
            self._read_journal()
            self._is_saved = False
            marks = self._history.observe_inputs(signatures, inputs, p_values)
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
        limits = self._limits
        file = None if self._path is None else HistoryFile(self._path)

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


def _warm_up(spare: History) -> None:
    """The first search compiles kernels."""
    images = torch.linspace(0, 1, 3 * 32 * 32).reshape(3, 1, 32, 32)
    spare.observe_inputs(spare.signer.sign(images), [Input(3, client="client")], np.ones(1))
