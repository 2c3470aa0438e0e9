"""Asking the store about checked images: in batches, off the event loop, and never for long."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields
from itertools import repeat

import numpy as np
import torch

from depthguard.errors import first_line
from depthguard.guard.guard import Guard
from depthguard.monitor.basis import Basis
from depthguard.monitor.marks import Marks
from depthguard.serving.monitoring.store import QueryBatch, Store
from depthguard.serving.senders import Caller
from depthguard.serving.settings import Settings
from depthguard.serving.submissions import Submission

_COUNTING_SECONDS = 0.5  # that /metrics waits for the store
_COMPLAINT_SECONDS = 60

_log = logging.getLogger("depthguard")


@dataclass(frozen=True)
class _Job:
    submission: Submission
    p_values: np.ndarray
    sender: Caller
    answer: asyncio.Future[Marks | None]


@dataclass
class _Batch:
    jobs: list[_Job] = field(default_factory=list)
    readings: int = 0
    is_started: bool = False
    is_late: bool = False

    def deliver(self, answers: Iterable[Marks | None]) -> None:
        for job, marks in zip(self.jobs, answers, strict=False):
            if not job.answer.done():
                job.answer.set_result(marks)


class MonitorQueue:
    """A batch is whatever arrived while the store had the one before it.

    A request that the store keeps waiting goes without its marks. Its images still reach the history
    later, as far as the queue has room, so that a slow moment hides little of an attack.
    """

    def __init__(self, store: Store, settings: Settings) -> None:
        self.counts: dict[str, int] = {}  # the history's, as of the last `recount`

        self._store = store
        self._settings = settings
        self._thread = ThreadPoolExecutor(1, "depthguard-monitor")

        self._batches: deque[tuple[_Batch, asyncio.TimerHandle]] = deque()  # the store has the first
        self._readings = 0
        self._working: asyncio.Task[None] | None = None
        self._counting: asyncio.Future[None] | None = None
        self._complained_at = -np.inf

    def adopt(self, guard: Guard) -> None:
        """Call this off the event loop, for each guard before it serves."""
        self._thread.submit(self._store.open, Basis.of(guard)).result()

    async def observe(self, submission: Submission, p_values: np.ndarray, sender: Caller) -> Marks | None:
        """None if the monitor could not be consulted in time."""
        size = len(submission.readings)
        if self._readings + size > self._settings.max_queue:
            return None

        job = _Job(submission, p_values, sender, asyncio.get_running_loop().create_future())
        batch = self._batch_with_room(size)
        batch.jobs.append(job)
        batch.readings += size
        self._readings += size

        oldest, _ = self._batches[0]
        return None if oldest.is_late else await job.answer

    async def released(self) -> None:
        """Returns once the requests that are waiting here have their answers."""
        if self._batches and not self._batches[0][0].is_late:
            newest, _ = self._batches[-1]
            await asyncio.wait([newest.jobs[-1].answer])

    async def recount(self) -> None:
        if self._counting is None or self._counting.done():
            self._counting = asyncio.get_running_loop().run_in_executor(self._thread, self._count)

        await asyncio.wait([self._counting], timeout=_COUNTING_SECONDS)

    async def close(self) -> None:
        if self._working is not None:
            await asyncio.wait([self._working], timeout=self._store.patience)

        try:
            await asyncio.to_thread(self._store.close)
        except Exception as error:
            _log.error("cannot save the monitor's history (%s)", first_line(error))

    def _batch_with_room(self, size: int) -> _Batch:
        if self._batches:
            last, _ = self._batches[-1]
            if (
                not (last.is_started or last.is_late)
                and last.readings + size <= self._settings.request_images
            ):
                return last

        batch = _Batch()
        deadline = asyncio.get_running_loop().call_later(self._store.patience, self._stop_waiting, batch)
        self._batches.append((batch, deadline))
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())

        return batch

    def _stop_waiting(self, batch: _Batch) -> None:
        batch.is_late = True
        batch.deliver(repeat(None))
        self._complain("its store is slow")

    async def _work(self) -> None:
        while self._batches:
            batch, deadline = self._batches[0]
            batch.is_started = True
            answers = await asyncio.get_running_loop().run_in_executor(
                self._thread, self._consult, batch.jobs
            )

            deadline.cancel()
            self._batches.popleft()
            self._readings -= batch.readings
            batch.deliver(answers)

    def _consult(self, jobs: list[_Job]) -> list[Marks | None]:
        try:
            readings = torch.cat([job.submission.readings for job in jobs])
            return _dealt(self._store.observe(readings, _queries(jobs)), jobs)
        except Exception as error:
            self._complain(first_line(error))
            return [None] * len(jobs)

    def _count(self) -> None:
        try:
            self.counts = self._store.counts()
        except Exception:  # the next query reports a store that is down
            self.counts = {}

    def _complain(self, cause: str) -> None:
        if time.monotonic() - self._complained_at > _COMPLAINT_SECONDS:
            self._complained_at = time.monotonic()
            _log.error("cannot consult the monitor (%s): answers go on without it", cause)


def _queries(jobs: list[_Job]) -> QueryBatch:
    counts: list[int] = []
    clients = []
    tenants = []
    for job in jobs:
        counts += job.submission.counts
        clients += [job.sender.client] * len(job.p_values)
        tenants += [job.sender.tenant] * len(job.p_values)

    return QueryBatch(counts, np.concatenate([job.p_values for job in jobs]), clients, tenants)


def _dealt(marks: Marks, jobs: list[_Job]) -> list[Marks | None]:
    """Each request's own rows."""
    columns = [getattr(marks, column.name) for column in fields(Marks)]

    answers: list[Marks | None] = []
    start = 0
    for job in jobs:
        stop = start + len(job.p_values)
        answers.append(Marks(*[column[start:stop] for column in columns]))
        start = stop

    return answers
