"""Worker processes that decode requests, with limits on their time and memory.

A request goes to a quick worker first, which has low limits. If it fails there, it gets one more try in the
slow worker, whose outcome stands. So a costly request holds a quick worker only briefly, and then waits
behind its like.
"""

import asyncio
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from queue import LifoQueue
from typing import Any, TypeVar

import cloudpickle
import torch
from starlette.exceptions import HTTPException

from depthguard.errors import DepthguardError, first_line
from depthguard.models.picture_functions import FunctionFailed
from depthguard.models.preprocessing import Preprocessing
from depthguard.serving.settings import Settings

T = TypeVar("T")
Work = Callable[[bytes, Preprocessing, Settings], T]  # on a request's content

_REFUSAL_SECONDS = 0.1
_LONGEST_TMPDIR = 64  # bytes. A socket's path in it takes 32 more, and may have about 100

_log = logging.getLogger("depthguard")


class OurFault(DepthguardError):
    """The message is for the operator, and never for a sender."""


@dataclass(frozen=True)
class Limits:
    settings: Settings  # with the limits on a request
    workers: int
    requests: int  # that are being decoded, or wait for it
    seconds: float  # of processor time, after which a request is interrupted
    deadline: float  # seconds by the clock, after which its worker is killed
    memory: int  # bytes beyond those of an idle worker. Only Linux enforces it
    niceness: int  # so that the model comes first


class Workers:
    """Call ``start`` first."""

    def __init__(self, preprocessing: Preprocessing, quick: Limits, slow: Limits) -> None:
        try:
            pickled = cloudpickle.dumps(preprocessing)
        except Exception as error:
            raise DepthguardError(
                f"cannot send {preprocessing.resize} to a worker process ({first_line(error)}): "
                "define it in a module that can be imported"
            ) from error

        self.preprocessing = preprocessing
        self.settings = slow.settings

        self._quick = _Pool(pickled, quick)
        self._slow = _Pool(pickled, slow)
        self._spare = _Worker(pickled, quick)
        self.are_broken = False  # no new worker can start, as when the preprocessing's file has changed

    def start(self) -> None:
        workers = self._quick.workers + self._slow.workers
        with ThreadPoolExecutor(len(workers)) as threads:
            list(threads.map(_Worker.start, workers))

    def close(self) -> None:
        for worker in self._quick.workers + self._slow.workers:
            worker.stop()

    def require_working(self) -> None:
        if self.are_broken:
            self._spare.start()
            self._spare.stop()
            self.are_broken = False

    async def run(self, work: Work[T], parts: Sequence[bytes]) -> T:
        """The ``parts`` of the content are joined there. Here a large copy would hold the model up."""
        if sum(map(len, parts)) <= self._quick.limits.settings.body_bytes:
            with suppress(Exception):
                return await self._quick.run(work, parts)

        try:
            return await self._slow.run(work, parts)
        except OurFault as error:
            _log.error("%s", error)
            self.are_broken = True
            raise HTTPException(503, "the service cannot decode now: its log has the cause") from None
        except Exception:
            await asyncio.sleep(_REFUSAL_SECONDS)  # or a sender who asks again at once takes the processor
            raise


class _Pool:
    """A thread waits on each busy worker."""

    def __init__(self, preprocessing: bytes, limits: Limits) -> None:
        self.limits = limits
        self.workers = [_Worker(preprocessing, limits) for _ in range(limits.workers)]

        self._room = limits.requests
        self._threads = ThreadPoolExecutor(limits.workers, "depthguard-decoding")
        self._idle: LifoQueue[_Worker] = LifoQueue()
        for worker in self.workers:
            self._idle.put(worker)

    async def run(self, work: Work[T], parts: Sequence[bytes]) -> T:
        if not self._room:
            raise HTTPException(503, "the decoders are busy: try again shortly", {"Retry-After": "1"})

        self._room -= 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, self._run, work, parts)
        finally:
            self._room += 1

    def _run(self, work: Work[T], parts: Sequence[bytes]) -> T:
        worker = self._idle.get()
        try:
            return worker.run(work, parts)
        finally:
            self._idle.put(worker)


class _Worker:
    def __init__(self, preprocessing: bytes, limits: Limits) -> None:
        self._preprocessing = preprocessing
        self._limits = limits
        self._process: Any = None

    def start(self) -> None:
        context = _context()
        self._line, far_end = context.Pipe()
        with far_end:
            process = context.Process(target=_serve, args=(far_end, self._limits), daemon=True)
            process.start()

        self._process = process
        try:
            self._line.send_bytes(self._preprocessing)
            failure = self._line.recv()
        except (EOFError, OSError):
            failure = "it ended at once"

        if failure:
            self.stop()
            raise OurFault(f"a worker process cannot run the preprocessing: {failure}")

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.join()

    def run(self, work: Work[T], parts: Sequence[bytes]) -> T:
        """A worker may be ended from outside, as by systemd. Only a second crash is the request's doing."""
        for _ in range(2):
            if self._process is None or not self._process.is_alive():
                self.start()

            try:
                result, error = self._ask(work, parts)
            except (EOFError, OSError):
                self.stop()
                continue

            if error is not None:
                raise error
            return result

        raise DepthguardError("the request made its decoder crash: check its images")

    def _ask(self, work: Work[T], parts: Sequence[bytes]) -> tuple[T, Exception | None]:
        for message in (pickle.dumps(work), *filter(None, parts), b""):
            self._line.send_bytes(message)

        if not self._line.poll(self._limits.deadline):
            self.stop()
            raise _too_costly("time")

        return pickle.loads(self._line.recv_bytes())


def _context() -> Any:
    """Workers that are forked from one server share torch, and start at once. It needs a temporary folder."""
    with suppress(ValueError, FileNotFoundError):
        if len(tempfile.gettempdirb()) <= _LONGEST_TMPDIR:
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["depthguard.serving.decoding"])
            return context

    return multiprocessing.get_context("spawn")


def _too_costly(resource: str) -> HTTPException:
    return HTTPException(
        413, f"the request takes too much {resource} to decode: send fewer or plainer images"
    )


# In the worker


class _Interrupted(BaseException):
    """It is no Exception, which decoders would catch."""


def _serve(line: Connection, limits: Limits) -> None:
    """Until the service closes the line, or dies."""
    for name in ("SIGINT", "SIGHUP"):  # a terminal sends these to workers too
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    torch.set_num_threads(1)

    try:
        preprocessing: Preprocessing = pickle.loads(line.recv_bytes())
        _try_out(preprocessing)  # so its libraries also load before any limit holds
    except Exception as error:
        line.send(first_line(error))
        return

    if sys.platform == "linux":
        _limit_memory(limits.memory)
    if hasattr(os, "nice"):
        os.nice(limits.niceness)

    with suppress(EOFError, OSError):
        line.send(None)
        while True:
            line.send_bytes(_outcome(line, preprocessing, limits))


def _outcome(line: Connection, preprocessing: Preprocessing, limits: Limits) -> bytes:
    """The next request's result and error, pickled."""
    work = line.recv()
    content = b"".join(iter(line.recv_bytes, b""))

    try:
        with _interrupted_after(limits.seconds):
            return pickle.dumps((work(content, preprocessing, limits.settings), None))
    except _Interrupted:
        return pickle.dumps((None, _too_costly("time")))
    except MemoryError:
        return pickle.dumps((None, _too_costly("memory")))
    except Exception as error:
        return pickle.dumps((None, _for_the_sender(error, preprocessing)))


def _try_out(preprocessing: Preprocessing) -> None:
    """Code is loaded anew in each worker, and may have been edited since the guard checked it."""
    if preprocessing.resize is not None:
        preprocessing.resize.require_same_pixels()


def _for_the_sender(error: Exception, preprocessing: Preprocessing) -> Exception:
    """What the operator's own code raises may hold a path, and may be no fault of the image."""
    if not isinstance(error.__cause__, FunctionFailed) and not isinstance(error, FunctionFailed):
        return error

    try:
        _try_out(preprocessing)
    except Exception as failure:
        return OurFault(f"the preprocessing has stopped working: {first_line(failure)}")

    return DepthguardError(
        "the service's preprocessing cannot take one of the images: save it as JPEG or PNG"
    )


@contextmanager
def _interrupted_after(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _Interrupted

    if not hasattr(signal, "setitimer"):
        yield
        return

    signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _limit_memory(growth: int) -> None:
    import resource

    pages = int(Path("/proc/self/statm").read_text().split()[5])
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    with suppress(ValueError):  # the operator's own limit is lower
        resource.setrlimit(resource.RLIMIT_DATA, (pages * resource.getpagesize() + growth, hard))
