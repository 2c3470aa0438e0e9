"""The processes that decode requests."""

import asyncio
import multiprocessing
import os
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image
from starlette.exceptions import HTTPException

from depthguard import Classifier, DepthguardError
from depthguard.models.named_code import NamedFunction
from depthguard.models.preprocessing import Preprocessing
from depthguard.serving import workers as module
from depthguard.serving.settings import Settings
from depthguard.serving.workers import Limits, Workers

PLAIN = Preprocessing(channels=3, size=(8, 8))
QUICK = Limits(
    Settings(token=None), workers=1, requests=8, seconds=0.2, deadline=30, memory=2**26, niceness=1
)
SLOW = Limits(Settings(token=None), workers=1, requests=2, seconds=20, deadline=30, memory=2**28, niceness=2)

# Too much memory for a quick worker, and for either. `bytes` reserves it at no cost in time, whereas filling
# it would race the limit on processor time.
LARGE = "bytes(2**27)"
HUGE = "bytes(2**29)"

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")


class Evaluated:
    """Unpickles as a function that evaluates this text, with the preprocessing as `p`."""

    def __init__(self, text):
        self.text = text

    def __reduce__(self):
        return partial(
            eval, f"lambda content, p, settings, os=__import__('os'), time=__import__('time'): {self.text}"
        ), ()


def run(workers, text):
    return asyncio.run(workers.run(Evaluated(text), []))


def niceness(workers, text="0"):
    """Tells which kind of worker finished the work."""
    return run(workers, f"({text}, os.nice(0))[1]") - os.nice(0)


@pytest.fixture
def started():
    made = []

    def start(preprocessing=PLAIN, quick=QUICK, slow=SLOW):
        made.append(Workers(preprocessing, quick, slow))
        made[-1].start()
        return made[-1]

    yield start
    for workers in made:
        workers.close()


@linux_only
def test_work_that_is_too_much_for_a_quick_worker_goes_to_the_slow_one(started):
    workers = started()
    busy = "[start := time.process_time(), any(iter(lambda: time.process_time() > start + 0.5, None))]"

    assert niceness(workers) == QUICK.niceness
    assert niceness(workers, busy) == niceness(workers, LARGE) == SLOW.niceness
    assert niceness(workers) == QUICK.niceness


@linux_only
@pytest.mark.parametrize(
    ("work", "limit", "error", "cause"),
    [
        ("any(iter(lambda: False, True))", {"seconds": 0.3}, HTTPException, "413.*time"),
        ("time.sleep(600)", {"deadline": 3}, HTTPException, "413.*time"),
        (HUGE, {}, HTTPException, "413.*memory"),
        ("os.kill(os.getpid(), 9)", {}, DepthguardError, "crash"),
    ],
    ids=["spins", "hangs", "grows", "dies"],
)
def test_a_worker_that_dies_or_overruns_fails_its_own_request_and_is_replaced(
    started, work, limit, error, cause
):
    workers = started(quick=replace(QUICK, **limit), slow=replace(SLOW, **limit))

    async def with_others():
        works = [Evaluated(work), Evaluated("p.size"), Evaluated("p.size")]
        return await asyncio.gather(*(workers.run(work, []) for work in works), return_exceptions=True)

    failure, *others = asyncio.run(with_others())

    assert others == [(8, 8)] * 2
    with pytest.raises(error, match=cause):
        raise failure
    assert niceness(workers) == QUICK.niceness
    assert niceness(workers, LARGE) == SLOW.niceness


@linux_only
def test_costly_requests_hold_up_only_their_like(started, tmp_path):
    workers = started()
    waiting = f"[{LARGE}, any(iter(lambda: time.sleep(0.02) or os.path.exists('{tmp_path}/go'), None))]"

    async def main():
        costly = [asyncio.create_task(workers.run(Evaluated(f"len({waiting})"), [])) for _ in range(3)]
        (refused,), held = await asyncio.wait(costly, return_when=asyncio.FIRST_COMPLETED)

        assert refused.exception().status_code == 503
        assert await workers.run(Evaluated("p.size"), []) == (8, 8)

        (tmp_path / "go").touch()
        assert await asyncio.gather(*held) == [2, 2]

    asyncio.run(main())


def through(function):
    return Classifier(lambda x: x, preprocess=function).preprocessing


def test_a_named_function_finds_its_neighbours_and_may_hold_anything(started, tmp_path):
    (tmp_path / "sides_of_it.py").write_text("SIZE = (8, 8)\n")
    code = "import threading, sides_of_it\nlock = threading.Lock()\n"
    code += "def shrink(picture):\n    with lock:\n        return picture.resize(sides_of_it.SIZE, 0)\n"
    (tmp_path / "own.py").write_text(code)
    picture = Image.effect_noise((30, 20), 50).convert("RGB")

    workers = started(through(NamedFunction(f"{tmp_path}/own.py:shrink")))
    work = Evaluated("p.fit_picture(__import__('PIL.Image').Image.frombytes('RGB', (30, 20), content))")
    pixels = asyncio.run(workers.run(work, [picture.tobytes()[:99], b"", picture.tobytes()[99:]]))

    assert np.array_equal((255 * pixels).round().permute(1, 2, 0), picture.resize((8, 8), 0))


def test_a_function_that_cannot_travel_stops_the_start(started):
    lock = threading.Lock()

    with pytest.raises(DepthguardError, match="module that can be imported"):
        started(through(lambda picture: lock and picture.resize((8, 8))))


@pytest.mark.parametrize("folder", [Mock(side_effect=FileNotFoundError), lambda: b"/long" * 30])
def test_workers_start_without_a_temporary_folder_that_can_hold_a_socket(monkeypatch, folder):
    monkeypatch.setattr(module.tempfile, "gettempdirb", folder)
    assert module._context() is multiprocessing.get_context("spawn")


@linux_only
def test_workers_end_with_a_service_that_is_killed(digit_guard_file, eventually):
    def descendants(pid):
        files = Path(f"/proc/{pid}/task").glob("*/children")
        children = [child for file in files for child in file.read_text().split()]
        return children + [each for child in children for each in descendants(child)]

    def is_running(pid):
        return subprocess.run(["grep", "-sq", "^State:.[^Z]", f"/proc/{pid}/status"]).returncode == 0

    command = [sys.executable, "-m", "depthguard", "serve", digit_guard_file, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        others = descendants(server.pid)
        server.kill()

    assert len(others) >= 3
    eventually(lambda: not any(map(is_running, others)))
