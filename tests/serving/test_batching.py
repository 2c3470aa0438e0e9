import asyncio
import threading
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import numpy as np

from depthguard.models.endpoints import Unavailable
from depthguard.serving.batching import Batcher, CheckFailed


def wait_for_queue(client, length):
    deadline = time.monotonic() + 30
    while f"depthguard_queued_images {length}.0" not in client.get("/metrics").text:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def run_together(sizes, most=8, poison=(), cancel=(), error=RuntimeError):
    """Request i sends ``sizes[i]`` images of the value i, to a model that echoes them."""
    batches = []

    def echo(requests):
        batches.append(sum(map(len, requests)))
        if any(request[0] in poison for request in requests):
            raise error("poison")
        return requests

    async def main():
        batcher = Batcher(echo, most)
        tasks = [batcher.submit([i] * n) for i, n in enumerate(sizes)]
        for i in cancel:
            tasks[i].cancel()
        return await asyncio.gather(*tasks, return_exceptions=True)

    answers = asyncio.run(main())
    return [a if isinstance(a, list) else type(a) for a in answers], batches


def test_requests_are_joined_in_order_up_to_the_limit():
    sizes = [1, 3, 4, 2, 7, 1, 8]
    answers, batches = run_together(sizes)
    assert answers == [[i] * n for i, n in enumerate(sizes)]
    assert batches == [8, 2, 8, 8]


def test_a_request_that_breaks_the_model_fails_alone():
    answers, _ = run_together([1] * 7, poison=[2, 6])
    assert answers == [[0], [1], CheckFailed, [3], [4], [5], CheckFailed]


def test_an_endpoint_that_is_down_is_asked_once_for_all_who_wait():
    assert run_together([1] * 20, poison=range(20), error=Unavailable) == ([CheckFailed] * 20, [8])


def test_a_cancelled_request_is_not_checked():
    assert run_together([1, 2, 1], cancel=[1]) == ([[0], asyncio.CancelledError, [2]], [2])


def test_concurrent_clients_each_get_their_own_verdict(start, infer, images, agree):
    batches, go = [], threading.Event()

    def before(x):
        batches.append(len(x))
        go.wait(30)
        if (x == 1).flatten(1).all(1).any():
            raise RuntimeError("a path that the client must not learn")

    client = start(before)
    with ThreadPoolExecutor(32) as pool:
        good = [pool.submit(infer, client, images[row : row + 2]) for row in range(0, 60, 2)]
        breaking = pool.submit(infer, client, np.full_like(images[:1], 255))
        assert infer(client, images[:1, :20]).status_code == 400
        wait_for_queue(client, 61)
        go.set()
    for row, future in zip(range(0, 60, 2), good, strict=True):
        agree(future.result().columns, slice(row, row + 2))
    assert breaking.result().status_code == 500 and "learn" not in breaking.result().text
    assert max(batches) > 20


def test_a_full_queue_answers_503_and_recovers(start, infer, images, agree):
    go = threading.Event()
    client = start(lambda x: go.wait(30), max_queue=4)
    with ThreadPoolExecutor(3) as pool:
        first = pool.submit(infer, client, images[:3])
        wait_for_queue(client, 3)
        assert infer(client, images[:2]).status_code == 503

        # Two requests vie for the last place. The loser is answered at once, and the winner is held.
        rivals = [pool.submit(infer, client, images[3:4]) for _ in range(2)]
        (loser,), (winner,) = wait(rivals, return_when=FIRST_COMPLETED)
        for refused in (loser.result(), infer(client, images[:1])):
            assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert client.get("/v2/health/live").status_code == 200
        go.set()
    agree(first.result().columns, slice(3))
    agree(winner.result().columns, slice(3, 4))
    agree(infer(client, images[:4]).columns, slice(4))
