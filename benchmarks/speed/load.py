"""The HTTP service under load: single-image clients against offline throughput, with every answer checked.

Rounds of offline checks and of load alternate, so that both meet the same machine, and each figure is the
median over rounds. Then one honest client is timed beside each kind of abuse, and for as long just before it.
Memory and processor time are read from Linux's /proc.

Each round has images of its own while the data lasts, since the monitor does less work for a repeat.
"""

import asyncio
import itertools
import json
import math
import os
import subprocess
import sys
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import depthguard as dg
from benchmarks import common
from benchmarks.monitor.histories import full_history
from benchmarks.speed.abuses import ABUSES, AUTHORISED, TOKEN, abused
from depthguard.monitor.settings import MonitorSettings
from depthguard.serving.settings import TOKEN_VARIABLE

ROUND_SECONDS = 6
TIMEOUT = 120  # seconds, after which an answer counts as lost
OUTCOMES = ("right", "wrong", "crossed", "lost")
MOST_GROWTH = 3 * 1024  # MiB over the idle server, the cap that docs/serving.md states


@dataclass(frozen=True)
class Exchange:
    number: int
    seconds: float
    answer: dict[str, Any] | None


@dataclass(frozen=True)
class Server:
    port: int
    pid: int

    def processor_seconds(self) -> float:
        ticks = sum(int(fields[11]) + int(fields[12]) for fields in statistics(self.pid))
        return ticks / os.sysconf("SC_CLK_TCK")

    def memory(self) -> float:
        """Resident, in MiB."""
        pages = sum(int(fields[21]) for fields in statistics(self.pid))
        return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def statistics(pid: int) -> Iterator[list[str]]:
    """What follows the name in /proc/PID/stat, for a process and for its workers."""
    with suppress(OSError):  # a worker has ended
        yield Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()

    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in listing.read_text().split():
                yield from statistics(int(child))


def under_load(
    data: str,
    detector: str,
    clients: int,
    seconds: int,
    holdout: int,
    abuses: list[str],
    monitor: bool,
    device: str,
) -> dict:
    bench = common.load(data, device)
    fitting = common.first(bench.holdout, holdout), common.first(bench.reference, holdout)
    guard = common.guard(bench.classifier, detector, *fitting)

    # A round has as many images as the offline rate would get through while it serves.
    pool = np.concatenate([bench.test[0], bench.reference[0]])
    n_rounds = math.ceil(seconds / ROUND_SECONDS)
    span = seconds / n_rounds
    guard.check(pool[:clients])
    rate = offline_rate(guard, pool[: 4 * clients], 4 * clients)
    n_images = max(int(rate * span / 2), 2 * clients)
    shares = pool[np.arange(n_rounds * n_images).reshape(n_rounds, n_images) % len(pool)]
    expected = [guard.check(images) for images in shares]

    with serving(guard, monitor, device) as server:
        rounds = [one_round(server, guard, images, clients, span / 2) for images in shares]
        idle_memory = server.memory()
        trials = {name: beside_abuse(server, name, shares[0], seconds / 12) for name in abuses}

    exchanges = []
    counts: Counter[str] = Counter()
    for verdicts, (_, made) in zip(expected, rounds, strict=True):
        exchanges += made
        counts += outcomes(made, verdicts, guard.threshold)

    result = {
        "rates": np.median([rates for rates, _ in rounds], 0).tolist(),
        "latency_ms": latency(exchanges),
        "outcomes": counts,
        "abuses": {},
    }
    for name, (before, during, memory) in trials.items():
        result["abuses"][name] = {
            "before_ms": latency(before),
            "during_ms": latency(during),
            "growth": memory - idle_memory,
            "outcomes": outcomes(during, expected[0], guard.threshold),
        }

    return result


def one_round(
    server: Server, guard: dg.Guard, images: np.ndarray, clients: int, seconds: float
) -> tuple[list[float], list[Exchange]]:
    """Images a second: offline, offline in small batches, and served. Then served / offline, twice."""
    used = time.process_time()
    offline = offline_rate(guard, images, len(images))
    offline_cost = (time.process_time() - used) / len(images)
    in_batches = offline_rate(guard, images[: 16 * clients], clients)

    used = server.processor_seconds()
    start = time.perf_counter()
    exchanges = asyncio.run(run_clients(server.port, images, clients, seconds))
    answered = sum(exchange.answer is not None for exchange in exchanges)
    served = answered / (time.perf_counter() - start)
    by_processor_time = answered * offline_cost / (server.processor_seconds() - used)

    return [offline, in_batches, served, served / offline, by_processor_time], exchanges


def beside_abuse(
    server: Server, name: str, images: np.ndarray, seconds: float
) -> tuple[list[Exchange], list[Exchange], float]:
    """One client's exchanges before the abuse and during it, and the server's highest memory."""
    honest = partial(run_clients, server.port, images, 1, compressed=True)  # so that it needs a worker too
    before = asyncio.run(honest(seconds))

    with abused(server.port, name), ThreadPoolExecutor(1) as pool:
        asyncio.run(honest(0.1))  # waits until the abuse has been taken in
        during = pool.submit(asyncio.run, honest(seconds))
        memory = server.memory()
        while not wait([during], timeout=0.02).done:
            memory = max(memory, server.memory())

    return before, during.result(), memory


def latency(exchanges: list[Exchange]) -> list[float]:
    """The median and the 99th percentile, in ms."""
    return np.quantile([1000 * exchange.seconds for exchange in exchanges], [0.5, 0.99]).tolist()


def offline_rate(guard: dg.Guard, images: np.ndarray, batch_size: int) -> float:
    start = time.perf_counter()
    for row in range(0, len(images), batch_size):
        guard.check(images[row : row + batch_size])

    return len(images) / (time.perf_counter() - start)


@contextmanager
def serving(guard: dg.Guard, monitor: bool, device: str) -> Iterator[Server]:
    """Run `depthguard serve` on a free port of this machine, with its log on."""
    environment = os.environ | {TOKEN_VARIABLE: TOKEN}

    with TemporaryDirectory() as folder:
        path = Path(folder, "guard.safetensors")
        guard.save(path)

        command = [sys.executable, "-m", "depthguard", "serve", path, "--port", "0", "--device", device]
        command += ["--resize", "crop"]  # so that an abuser's huge files cost a resize too
        command += ["--log", Path(folder, "log")]
        if monitor:
            full_history(guard, MonitorSettings()).save(Path(folder, "history"))
            command += ["--monitor", "--history", Path(folder, "history")]

        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
            try:
                line = process.stdout.readline()
                if not line:
                    raise dg.DepthguardError("the server did not start")
                yield Server(int(line.rpartition(":")[2]), process.pid)
            finally:
                process.terminate()


async def run_clients(
    port: int, images: np.ndarray, clients: int, seconds: float, compressed: bool = False
) -> list[Exchange]:
    """Bare sockets leave the processor to the server."""
    numbers = itertools.count()
    exchanges = []
    end = time.perf_counter() + seconds

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)

        while time.perf_counter() < end:
            number = next(numbers)
            start = time.perf_counter()
            writer.write(request(number, images[number % len(images)], compressed))
            try:
                answer = await asyncio.wait_for(read_answer(reader), TIMEOUT)
            except (OSError, EOFError):
                answer = None

            exchanges.append(Exchange(number, time.perf_counter() - start, answer))
            if answer is None:
                break

        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))

    return exchanges


def request(number: int, image: np.ndarray, compressed: bool) -> bytes:
    tensor = {
        "name": "images",
        "datatype": "UINT8",
        "shape": [1, *image.shape],
        "parameters": {"binary_data_size": image.size},
    }
    head = json.dumps({"id": str(number), "inputs": [tensor]})
    body = head.encode() + image.tobytes()
    if compressed:
        body = zlib.compress(body)

    return (
        f"POST /v2/models/guard/infer HTTP/1.1\r\nHost: 127.0.0.1\r\n{AUTHORISED}"
        f"Content-Length: {len(body)}\r\nContent-Encoding: {'deflate' if compressed else 'identity'}\r\n"
        f"Inference-Header-Content-Length: {len(head)}\r\n\r\n"
    ).encode() + body


async def read_answer(reader: asyncio.StreamReader) -> dict[str, Any] | None:
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    length = int(head.split(b"content-length:")[1].split()[0])
    body = await reader.readexactly(length)

    return json.loads(body) if head.split()[1] == b"200" else None


def outcomes(exchanges: list[Exchange], expected: Any, threshold: float) -> Counter[str]:
    return Counter(outcome(exchange, expected, threshold) for exchange in exchanges)


def outcome(exchange: Exchange, expected: Any, threshold: float) -> str:
    """One of OUTCOMES. Float rounding may move a score a little, and so a flag next to the threshold."""
    if exchange.answer is None:
        return "lost"
    if exchange.answer["id"] != str(exchange.number):
        return "crossed"

    served = {output["name"]: output["data"][0] for output in exchange.answer["outputs"]}
    row = exchange.number % len(expected)
    tolerance = 0.01 * float(expected.score.std())
    is_borderline = abs(expected.score[row] - threshold) <= tolerance

    is_right = (
        served["label"] == expected.label[row]
        and abs(served["score"] - expected.score[row]) <= tolerance
        and abs(served["p_value"] - expected.p_value[row]) <= 0.03
        and (served["flagged"] == expected.flagged[row] or is_borderline)
        and served.get("monitored", True)
    )

    return "right" if is_right else "wrong"


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--data", choices=common.MODELS, default="cifar10")
    parser.add_argument("--detector", action="extend", nargs="+", metavar="SPEC", help="(default: fusion)")
    parser.add_argument("--abuse", nargs="*", choices=ABUSES, default=list(ABUSES), help="(default: all)")
    parser.add_argument("--monitor", action="store_true", help="serve with the monitor, its history full")
    common.add_sizes(
        parser,
        clients=common.Size(32, 4, "that each send one image at a time"),
        seconds=common.Size(60, 2, "for throughput; each abuse lasts a twelfth of it"),
        holdout=common.Size(500, 100, "images that fit the guard, with as many for reference"),
    )
    options = parser.parse_args()

    detectors = options.detector or ["fusion"]
    sizes = (options.clients, options.seconds, options.holdout)
    setting = (options.abuse, options.monitor, options.device)
    cases = [(options.data, detector, *sizes, *setting) for detector in detectors]
    results = common.measure(under_load, cases, options.out / "load")

    show_throughput(detectors, results, options.clients)
    trials = []
    for detector, result in zip(detectors, results, strict=True):
        trials += [(detector, name, trial) for name, trial in result["abuses"].items()]
    if trials:
        show_abuses(trials)

    measured = results + [trial for _, _, trial in trials]
    if any(result["outcomes"].keys() != {"right"} for result in measured):
        raise dg.DepthguardError("some answers were wrong, crossed or lost")
    if any(trial["growth"] > MOST_GROWTH for _, _, trial in trials):
        raise dg.DepthguardError(f"the server's memory grew by more than {MOST_GROWTH} MiB")


def show_throughput(detectors: list[str], results: list[dict], clients: int) -> None:
    rows = []
    for detector, result in zip(detectors, results, strict=True):
        offline, in_batches, served, by_the_clock, by_processor_time = result["rates"]
        shares = [f"{by_the_clock:.0%}", f"{by_processor_time:.0%}"]
        counts = [result["outcomes"].get(name, 0) for name in OUTCOMES]
        rows.append([detector, offline, in_batches, served, *shares, *result["latency_ms"], *counts])

    rates = ["offline, images/s", f"offline in batches of {clients}", "served, images/s"]
    shares = ["served / offline", "the same by CPU time"]
    common.table(["detector", *rates, *shares, "median, ms", "99th percentile, ms", *OUTCOMES], rows, "Load")


def show_abuses(trials: list[tuple[str, str, dict]]) -> None:
    rows = []
    for detector, name, trial in trials:
        cells = []
        for before, during in zip(trial["before_ms"], trial["during_ms"], strict=True):
            cells += [during, f"{during / before:.1f}×"]

        right = f"{trial['outcomes'].get('right', 0)} of {sum(trial['outcomes'].values())}"
        rows.append([detector, name, *cells, round(trial["growth"]), right])

    latencies = ["median, ms", "of normal", "99th percentile, ms", "of normal"]
    common.table(["detector", "abuse", *latencies, "memory over idle, MiB", "right"], rows, "Abuses")
