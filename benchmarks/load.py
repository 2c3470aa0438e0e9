"""The HTTP service under load: single-image clients against offline throughput, with every answer checked.

Rounds of offline checks and of load alternate, so that both meet the same machine.
"""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import depthguard as dg
from benchmarks import common
from depthguard.serving.settings import TOKEN_VARIABLE

ROUNDS = 3
TIMEOUT = 120  # seconds, after which an answer counts as lost


def load(data: str, detector: str, clients: int, seconds: float, fitting: int, device: str) -> dict:
    bench = common.load(data, device)
    holdout, reference = ((x[:fitting], y[:fitting]) for x, y in (bench.holdout, bench.reference))
    guard = dg.Guard(bench.classifier, detector).fit(holdout, reference)
    guard.check(bench.test[0][:clients])
    # As many images as an offline round checks in its share of the time.
    start = time.perf_counter()
    guard.check(bench.test[0][: 4 * clients])
    rate, span = 4 * clients / (time.perf_counter() - start), seconds / ROUNDS
    images = bench.test[0][: max(int(rate * span / 4), 2 * clients)]

    offline, small, served, latencies, outcomes = [], [], [], [], Counter()
    with _server(guard, device) as port:
        for _ in range(ROUNDS):
            start = time.perf_counter()
            expected = guard.check(images)
            offline.append(len(images) / (time.perf_counter() - start))
            start, some = time.perf_counter(), images[: 16 * clients]
            for row in range(0, len(some), clients):
                guard.check(some[row : row + clients])
            small.append(len(some) / (time.perf_counter() - start))
            start = time.perf_counter()
            answers = asyncio.run(_clients(port, images, clients, span / 2))
            served.append(sum(answer is not None for *_, answer in answers) / (time.perf_counter() - start))
            latencies += [latency for _, latency, _ in answers]
            tolerance = 0.01 * float(expected.score.std())
            for number, _, answer in answers:
                outcomes[_judge(answer, number, expected, tolerance, guard.threshold)] += 1
    return {
        "offline": float(np.median(offline)),
        "offline_small": float(np.median(small)),
        "served": float(np.median(served)),
        "latency_ms": (1000 * np.quantile(latencies, [0.5, 0.99])).tolist(),
        "outcomes": outcomes,
    }


@contextmanager
def _server(guard: dg.Guard, device: str) -> Iterator[int]:
    with TemporaryDirectory() as folder:
        guard.save(path := Path(folder, "guard.safetensors"))
        command = [sys.executable, "-m", "depthguard", "serve", path, "--port", "0", "--device", device]
        environment = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
            try:
                line = server.stdout.readline() or sys.exit("the server did not start")
                yield int(line.rpartition(":")[2])
            finally:
                server.terminate()


async def _clients(port: int, images: np.ndarray, clients: int, seconds: float) -> list[tuple]:
    """Each request's number, latency and answer. Bare sockets leave the processor to the server."""
    numbers, answers, end = count(), [], time.perf_counter() + seconds

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (start := time.perf_counter()) < end:
            number = next(numbers)
            writer.write(_request(number, images[number % len(images)]))
            try:
                answer = await asyncio.wait_for(_response(reader), TIMEOUT)
            except (OSError, EOFError):
                answer = None
            answers.append((number, time.perf_counter() - start, answer))
            if answer is None:
                break
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return answers


def _request(number: int, image: np.ndarray) -> bytes:
    tensor = {"name": "images", "datatype": "UINT8", "shape": [1, *image.shape]}
    inputs = [tensor | {"parameters": {"binary_data_size": image.size}}]
    head = json.dumps({"id": str(number), "inputs": inputs})
    return (
        f"POST /v2/models/guard/infer HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        f"Content-Length: {len(head) + image.size}\r\n"
        f"Inference-Header-Content-Length: {len(head)}\r\n\r\n{head}"
    ).encode() + image.tobytes()


async def _response(reader: asyncio.StreamReader) -> dict | None:
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    body = await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
    return json.loads(body) if head.split()[1] == b"200" else None


def _judge(answer: dict | None, number: int, expected, tolerance: float, threshold: float) -> str:
    """Float rounding may move a score by ``tolerance``, and so a flag only that close to the threshold."""
    if answer is None:
        return "lost"
    if answer["id"] != str(number):
        return "crossed"
    got, row = {output["name"]: output["data"][0] for output in answer["outputs"]}, number % len(expected)
    right = (
        got["label"] == expected.label[row]
        and abs(got["score"] - expected.score[row]) <= tolerance
        and abs(got["p_value"] - expected.p_value[row]) <= 0.03
        and (got["flagged"] == expected.flagged[row] or abs(expected.score[row] - threshold) <= tolerance)
    )
    return "right" if right else "wrong"


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--detector", nargs="+", default=["fusion"])
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=30, help="of measuring, half of it under load")
    parser.add_argument("--fitting", type=int, default=500, help="holdout images, and as many for reference")
    args = parser.parse_args()
    cases = [(args.data, d, args.clients, args.seconds, args.fitting, args.device) for d in args.detector]
    results = common.measure(load, cases, args.out / "load")
    header = ["detector", "offline, images/s", f"offline in batches of {args.clients}", "served, images/s"]
    header += ["served / offline", "median, ms", "99th percentile, ms", "right", "wrong", "crossed", "lost"]
    rows = [
        [detector, r["offline"], r["offline_small"], r["served"], f"{r['served'] / r['offline']:.0%}"]
        + r["latency_ms"]
        + [r["outcomes"].get(outcome, 0) for outcome in header[-4:]]
        for detector, r in zip(args.detector, results, strict=True)
    ]
    common.table(header, rows)
    if any(result["outcomes"].keys() != {"right"} for result in results):
        sys.exit("some answers were wrong, crossed or lost")


if __name__ == "__main__":
    main()
