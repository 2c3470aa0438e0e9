"""Answering concurrent requests together, on the one thread that owns the model."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from depthguard.models.endpoints import Unavailable

Request = TypeVar("Request", bound=Sized)  # its length is its number of images
Answer = TypeVar("Answer")

# How long the thread may stand idle for a fuller batch: a share of the last batch's time, and at most this.
_PATIENCE = 0.25
_MOST_SECONDS = 0.05

_log = logging.getLogger("depthguard")


class CheckFailed(Exception):
    """The model or the detector raised on this request's images. The log has the traceback."""


@dataclass(frozen=True)
class _Job:
    request: Any
    answer: asyncio.Future[Any]

    @property
    def wanted(self) -> bool:
        """False once its request has been cancelled."""
        return not self.answer.cancelled()


class Batcher(Generic[Request, Answer]):
    """A batch is whatever arrived while the one before it ran, in order, up to ``most`` images.

    Clients that wait for an answer before they ask again would settle into two half-size batches that
    take turns. So after a batch there is a short wait for as many requests as it answered. A lone
    client, or the first after a pause, never waits.
    """

    def __init__(
        self,
        answer_all: Callable[[list[Request]], Sequence[Answer]],
        most: int,
        thread: Executor | None = None,
    ) -> None:
        self._answer_all = answer_all
        self._most = most
        self._thread = thread

        self._waiting: deque[_Job] = deque()
        self._arrival = asyncio.Event()
        self._working: asyncio.Task[None] | None = None

    def submit(self, request: Request) -> asyncio.Future[Answer]:
        job = _Job(request, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        self._arrival.set()

        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())

        return job.answer

    async def _work(self) -> None:
        while self._waiting:
            jobs = self._take()
            start = time.monotonic()
            await self._answer(jobs)
            seconds = time.monotonic() - start

            expected = len(self._waiting) + len(jobs)
            await self._wait_for_more(expected, min(_PATIENCE * seconds, _MOST_SECONDS))

    async def _wait_for_more(self, expected: int, seconds: float) -> None:
        """Until that many requests are waiting, a batch is full, or the time is up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while len(self._waiting) < expected and self._images_waiting() < self._most:
                    self._arrival.clear()
                    await self._arrival.wait()

    def _images_waiting(self) -> int:
        return sum(len(job.request) for job in self._waiting)

    def _take(self) -> list[_Job]:
        """The oldest request, and as many after it as fit in a batch."""
        jobs = [self._waiting.popleft()]
        size = len(jobs[0].request)

        while self._waiting and size + len(self._waiting[0].request) <= self._most:
            job = self._waiting.popleft()
            jobs.append(job)
            size += len(job.request)

        return jobs

    async def _answer(self, jobs: list[_Job]) -> None:
        """A batch that fails is halved until only the requests at fault fail."""
        jobs = [job for job in jobs if job.wanted]
        if not jobs:
            return

        requests = [job.request for job in jobs]
        try:
            answers = await asyncio.get_running_loop().run_in_executor(
                self._thread, self._answer_all, requests
            )
        except Unavailable as error:
            # Each further call would go through all its retries, while the queue waits.
            _log.error("%s", error)
            _fail([*jobs, *self._waiting])
            self._waiting.clear()
            return
        except Exception:
            if len(jobs) == 1:
                _log.exception("the check of a request failed")
                _fail(jobs)
                return
        else:
            for job, answer in zip(jobs, answers, strict=True):
                if job.wanted:
                    job.answer.set_result(answer)
            return

        # Outside the handler, whose traceback would keep the failed batch's memory.
        half = len(jobs) // 2
        await self._answer(jobs[:half])
        await self._answer(jobs[half:])


def _fail(jobs: list[_Job]) -> None:
    for job in jobs:
        if job.wanted:
            job.answer.set_exception(CheckFailed())


def spans(parts: Iterable[Sized]) -> Iterator[slice]:
    """Each part's own rows, once they are joined."""
    start = 0
    for part in parts:
        yield slice(start, start + len(part))
        start += len(part)
