"""Asking the store about checked images: in batches, off the event loop, and never for long."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields

import numpy as np
import torch

from depthguard.errors import first_line
from depthguard.guard.guard import Guard
from depthguard.monitor.basis import Basis
from depthguard.monitor.marks import Marks
from depthguard.serving.batching import Batcher, spans
from depthguard.serving.callers import Caller
from depthguard.serving.monitoring.store import QueryBatch, Store
from depthguard.serving.settings import Settings
from depthguard.serving.submissions import Submission

_COUNTING_SECONDS = 0.5  # that /metrics waits for the store
_COMPLAINT_SECONDS = 60

_log = logging.getLogger("depthguard")


@dataclass(frozen=True)
class _Request:
    submission: Submission
    p_values: np.ndarray
    sender: Caller

    def __len__(self) -> int:
        return len(self.submission.readings)


class MonitorQueue:
    """A request that the store keeps waiting goes without its marks, and so do all others until it answers.

    Their images still reach the history later, as far as the queue has room, so that a slow moment hides
    little of an attack.
    """

    def __init__(self, store: Store, settings: Settings) -> None:
        self.counts: dict[str, int] = {}  # the history's, as of the last `recount`

        self._store = store
        self._settings = settings
        self._thread = ThreadPoolExecutor(1, "depthguard-monitor")
        self._batcher = Batcher(self._consult, settings.request_images, self._thread)

        self._newest: asyncio.Future[Marks | None] | None = None
        self._overdue: asyncio.Future[Marks | None] | None = None
        self._counting: asyncio.Future[None] | None = None
        self._complained_at = -np.inf

    def adopt(self, guard: Guard) -> None:
        """Call this off the event loop, for each guard before it serves."""
        self._thread.submit(self._store.open, Basis.of(guard)).result()

    async def observe(self, submission: Submission, p_values: np.ndarray, sender: Caller) -> Marks | None:
        """None if the monitor could not be consulted in time."""
        request = _Request(submission, p_values, sender)
        if self._batcher.unanswered + len(request) > self._settings.max_queue:
            return None

        answer = self._newest = self._batcher.submit(request)
        if self._is_behind:
            return None

        await asyncio.wait([answer], timeout=self._store.patience)
        if answer.done():
            return answer.result()

        self._overdue = answer
        self._complain("its store is slow")
        return None

    async def released(self) -> None:
        """Returns once the requests that are waiting here have their answers."""
        if self._newest is not None and not self._is_behind:
            await asyncio.wait([self._newest])

    async def recount(self) -> None:
        if self._counting is None or self._counting.done():
            self._counting = asyncio.get_running_loop().run_in_executor(self._thread, self._count)

        await asyncio.wait([self._counting], timeout=_COUNTING_SECONDS)

    async def close(self) -> None:
        if self._newest is not None:
            await asyncio.wait([self._newest], timeout=self._store.patience)

        try:
            await asyncio.to_thread(self._store.close)
        except Exception as error:
            _log.error("cannot save the monitor's history (%s)", first_line(error))

    @property
    def _is_behind(self) -> bool:
        return self._overdue is not None and not self._overdue.done()

    def _consult(self, requests: list[_Request]) -> list[Marks | None]:
        try:
            readings = np.concatenate([request.submission.readings for request in requests])
            marks = self._store.observe(torch.from_numpy(readings), _queries(requests))
        except Exception as error:
            self._complain(first_line(error))
            return [None] * len(requests)

        columns = [getattr(marks, column.name) for column in fields(Marks)]
        own_rows = spans([request.p_values for request in requests])

        return [Marks(*[column[rows] for column in columns]) for rows in own_rows]

    def _count(self) -> None:
        try:
            self.counts = self._store.counts()
        except Exception:  # the next query reports a store that is down
            self.counts = {}

    def _complain(self, cause: str) -> None:
        if time.monotonic() - self._complained_at > _COMPLAINT_SECONDS:
            self._complained_at = time.monotonic()
            _log.error("cannot consult the monitor (%s): answers go on without it", cause)


def _queries(requests: list[_Request]) -> QueryBatch:
    counts: list[int] = []
    clients = []
    tenants = []
    for request in requests:
        counts += request.submission.counts
        clients += [request.sender.client] * len(request.p_values)
        tenants += [request.sender.tenant] * len(request.p_values)

    return QueryBatch(counts, np.concatenate([request.p_values for request in requests]), clients, tenants)
