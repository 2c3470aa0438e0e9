"""The monitor on honest traffic: false marks, cost, what a flood takes, and streams that are alike by nature.

The photographs need the `hub` extra. `probing` measures the attackers.
"""

import copy
import time
import tracemalloc
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import depthguard as dg
from benchmarks import common
from benchmarks.evasion.blacklight import Blacklight
from benchmarks.monitor import streams
from benchmarks.monitor.histories import full_history, random_signatures
from depthguard.api.guard import fitted
from depthguard.api.monitor import monitor_of
from depthguard.data import corruptions
from depthguard.data.batch import Batch
from depthguard.data.imageset import ImageSet
from depthguard.data.loading import stream_batches, with_ids
from depthguard.guard.fitting import measure_likeness
from depthguard.monitor.basis import Basis
from depthguard.monitor.history import History
from depthguard.monitor.settings import MonitorSettings
from depthguard.monitor.signatures import Signatures

PARTS = ["honest", "photos", "filling", "cost", "flood", "alike"]
HOLDOUT = 1600
BATCH = 64
MOST_FLOOD = 6  # times the capacity

ALIKE = {
    "CIFAR-10 with one caption": streams.captioned,
    "CIFAR-10 with a black frame": streams.framed,
    "Handwritten digits": streams.digits,
    "A fixed camera": streams.fixed_camera,
    "Video": streams.video,
    "A scanned form": streams.forms,
}

Row = list[Any]


def cifar_guard(detector: str, device: str, cache: Path) -> dg.Guard:
    bench = common.load("cifar10", device)
    holdout = common.first(bench.holdout, HOLDOUT)

    return common.guard(bench.classifier, detector, holdout, bench.reference, 0.01, cache=cache)


def basis_of(clean: Tensor) -> Basis:
    """As from any guard with this holdout: links do not depend on the model or the detector."""
    return Basis(0, measure_likeness(with_ids(ImageSet.of(clean)), 0).numpy(), (len(clean),))


def holdout_basis(name: str) -> Basis:
    return basis_of(streams.as_floats(streams.pixels_of(name, "test")[:HOLDOUT]))


def signed(history: History | Blacklight, x: Tensor) -> Signatures:
    return Signatures.join([history.signer.sign(batch) for batch in x.split(BATCH)])


def marked(history: History | Blacklight, x: Tensor) -> np.ndarray:
    """Without clients, p-values play no part."""
    return history.observe(signed(history, x), np.ones(len(x))).probing


def share(probing: np.ndarray) -> str:
    return f"{100 * probing.mean():.2f}"


def stream_row(guard: dg.Guard, pictures: list[Image.Image], order: np.ndarray) -> Row:
    """Ours, Blacklight, and Blacklight if exact repeats are answered from a cache."""
    ours = History(Basis.of(fitted(guard)), MonitorSettings())
    blacklight = Blacklight(Basis.of(fitted(guard)))

    parts: dict[Any, list[Signatures]] = {ours: [], blacklight: []}
    for batch in stream_batches(pictures, guard.classifier):
        for history, signatures in parts.items():
            signatures.append(history.signer.sign(batch.pixels))

    marks = []
    for history, signatures in parts.items():
        marks.append(history.observe(Signatures.join(signatures)[order], np.ones(len(order))).probing)

    is_first = np.zeros(len(order), bool)
    is_first[np.unique(order, return_index=True)[1]] = True

    return [*map(share, marks), share(marks[1] & is_first)]


def honest(detector: str, length: int, device: str, cache: Path) -> list[Row]:
    guard = cifar_guard(detector, device, cache)
    originals = [Image.fromarray(pixels) for pixels in streams.unseen("cifar10")]
    pictures, order = streams.with_repeats(originals, length)
    rows = [["CIFAR-10, no client ids", *stream_row(guard, pictures, order)]]

    verdicts = guard.check(pictures)
    x = Batch.join(stream_batches(pictures, guard.classifier)).pixels
    senders = {
        "100 clients": np.arange(length) % 100,
        "a client for each predicted class": verdicts.label[order],
        "one client": np.zeros(length, int),
    }

    for name, clients in senders.items():
        history = History(Basis.of(fitted(guard)), MonitorSettings())
        marks = history.observe(signed(history, x)[order], verdicts.p_value[order], clients.tolist())
        rows.append([f"CIFAR-10, {name}", share(marks.probing), None, None])

    return rows


def photos(model: str, length: int, device: str) -> list[Row]:
    """The first half of the photographs is the holdout. Links do not depend on the detector."""
    cut = len(common.photos()) // 2
    holdout = streams.photographs(slice(min(cut, length)))
    guard = dg.Guard(dg.load_classifier(model, device=device), "softmax").fit(holdout)

    pictures, order = streams.with_repeats(streams.photographs(slice(cut, None)), length)
    return [["Photographs, no client ids", *stream_row(guard, pictures, order)]]


def filling(capacity: int) -> list[Row]:
    """Distinct images only, the test rows last. The share is of those since the row before."""
    cifar = []
    for name in ("cifar10", "cifar100"):
        cifar += [
            streams.pixels_of(name, "train"),
            streams.pixels_of(name, "test")[HOLDOUT : common.FITTING_ROWS],
        ]
    cifar = np.concatenate([*cifar, streams.unseen("cifar100"), streams.unseen("cifar10")])

    # Turned images do not link with upright ones, so they can stand in for more.
    turned = np.concatenate([np.rot90(cifar, turns, (1, 2)) for turns in (1, 2, 3)])
    sets = {
        "CIFAR-10 and CIFAR-100": ("cifar10", cifar),
        "The same, after turned copies": ("cifar10", np.concatenate([turned, cifar])),
        "MNIST": ("mnist", np.concatenate([streams.pixels_of("mnist", "train"), streams.unseen("mnist")])),
    }

    rows = []
    for label, (name, pixels) in sets.items():
        pixels = pixels[-capacity:]
        history = History(holdout_basis(name), MonitorSettings())
        probing = [marked(history, streams.as_floats(part)) for part in np.array_split(pixels, 100)]
        quarters = np.array_split(np.concatenate(probing), 4)
        rows.append([label, len(pixels), *map(share, quarters), f"{history.threshold.at(len(pixels)):.2f}"])

    return rows


def cost(detector: str, capacity: int, count: int, device: str, cache: Path) -> list[Row]:
    """In processor time, and in turns. The history is full, so making room is part of the cost."""
    guard = cifar_guard(detector, device, cache)
    pixels = streams.unseen("cifar10")[:count]

    history = full_history(guard, MonitorSettings(capacity=capacity))
    monitor = monitor_of(guard, history)

    rows = []
    singles = np.split(pixels[: count // 20], count // 20)
    batches = np.array_split(pixels[count // 20 :], max(count // BATCH, 1))

    for name, calls in {"Batches": batches, "One image at a time": singles}.items():
        monitor.check(pixels[-1:])
        seconds = np.zeros(2)
        for images in calls:
            seconds += _seconds(guard.check, images), _seconds(monitor.check, images, "client")

        alone, monitored = 1000 * seconds / sum(map(len, calls))
        rows.append([name, f"{alone:.2f}", f"{monitored - alone:.2f}", 100 * (monitored / alone - 1)])

    tracemalloc.start()
    twin = copy.deepcopy(history)
    memory, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    sizes = f"{memory / 1e6:.0f} MB in memory, and {len(twin.to_bytes()) / 1e6:.0f} MB as a file"
    return [*rows, [f"{history.counts()}: {sizes}"]]


def _seconds(work: Callable[..., Any], *arguments: Any) -> float:
    start = time.process_time()
    work(*arguments)

    return time.process_time() - start


def flood(capacity: int, sender: str, copies: int) -> Row:
    """Others have filled the history. The attacker has a marked cluster and an unmarked one, and floods.

    ``copies`` of each of the flood's images are near-duplicates. The figures are multiples of the capacity.
    """
    random = np.random.default_rng(0)
    history = History(holdout_basis("cifar10"), MonitorSettings(capacity=capacity))
    like = signed(history, torch.zeros(1, 3, 32, 32))

    def variants(n_images: int, n_each: int) -> Signatures:
        bits = random_signatures(like, n_images, random).bits.repeat(n_each, 0)
        return replace(random_signatures(like, n_images * n_each, random), bits=bits)

    def send(signatures: Signatures, is_attacker: bool, to: History = history) -> np.ndarray:
        count = len(signatures)
        clients = random.integers(1000, size=count)
        if is_attacker:
            clients = np.full(count, -1) if sender == "one id" else random.integers(2**62, size=count)

        return to.observe(
            signatures, np.ones(count), None if sender == "no ids" else clients.tolist()
        ).cluster

    others = variants(capacity, 1)
    sample = slice(None, None, -max(capacity // 100, 1))
    watched = [(others[sample], send(others, False)[sample])]
    for probes in (variants(1, 10), variants(1, 30)):
        watched.append((probes, send(probes, True)))

    # A repeat of what is remembered gets its cluster again. The newest are asked first, and push out nothing.
    needed: list[Any] = [None] * len(watched)
    for twentieth in range(1, 20 * MOST_FLOOD + 1):
        send(variants(max(capacity // 20 // copies, 1), copies), True)

        for index, (signatures, clusters) in enumerate(watched):
            if needed[index] is None:
                kept = (send(signatures, False, copy.deepcopy(history)) == clusters).mean()
                is_flushed = kept < 0.5 if index == 0 else kept == 0
                needed[index] = f"{twentieth / 20:.2f}" if is_flushed else None

    kind = "distinct images" if copies == 1 else f"clusters of {copies}"
    return [f"{kind.capitalize()}, {sender}", *(cell or f"over {MOST_FLOOD}" for cell in needed)]


def alike(name: str, count: int) -> Row:
    """Half of the stream calibrates. The probes are 50 copies of an image, with noise of 2/255."""
    clean, traffic = ALIKE[name](2 * count).chunk(2)
    traffic, targets = traffic[: -count // 20], traffic[-count // 20 :]
    ordinary = holdout_basis("cifar10")

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        adapted = History(basis_of(clean), MonitorSettings())

    row = [
        name,
        share(marked(History(ordinary, MonitorSettings()), traffic)),
        share(marked(adapted, traffic)),
    ]

    caught = []
    for target in targets:
        probes = [corruptions.noise(target[None], 2 / 255, key) for key in range(50)]
        caught.append(marked(copy.deepcopy(adapted), torch.cat(probes)).any())

    warns = "yes" if warned else "no"
    return [*row, warns, round(100 * np.mean(caught)), share(marked(Blacklight(ordinary), traffic))]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--part", action="append", choices=PARTS, help="(default: all)")
    parser.add_argument("--detector", default="fusion", metavar="SPEC", help="or a stored guard for CIFAR-10")
    parser.add_argument("--model", default="hf:microsoft/resnet-18", help="for the photographs")
    common.add_sizes(
        parser,
        stream=common.Size(5000, 100, "honest queries"),
        capacity=common.Size(100_000, 400, "queries remembered"),
        timed=common.Size(3400, 40, "images that are checked for the cost"),
        flooded=common.Size(4000, 200, "the capacity under a flood"),
        alike=common.Size(1000, 40, "images of a stream that calibrate, and as many that test"),
    )
    options = parser.parse_args()
    parts = options.part or PARTS
    cache = options.out / "cache"

    def measure(function: Callable[..., Any], *cases: tuple) -> list[Any]:
        return common.measure(function, cases, options.out / "monitor", options.jobs)

    rows = []
    if "honest" in parts:
        rows += measure(honest, (options.detector, options.stream, options.device, cache))[0]
    if "photos" in parts:
        rows += measure(photos, (options.model, options.stream, options.device))[0]
    if rows:
        common.table(
            ["Honest queries marked, %", "Monitor", "Blacklight", "Blacklight, without repeats"],
            rows,
            "False marks",
        )

    if "filling" in parts:
        header = ["Marked, %", "Images", "First quarter", "Second", "Third", "Last", "Last threshold"]
        common.table(header, measure(filling, (options.capacity,))[0], "Filling")

    if "cost" in parts:
        case = (options.detector, options.capacity, options.timed, options.device, cache)
        ((*rows, size),) = measure(cost, case)
        common.table(["Check", "Guard, ms an image", "Added, ms", "Added, %"], rows, "Cost")
        print(*size, end="\n\n")

    if "flood" in parts:
        cases = []
        for copies in (1, 20):
            cases += [(options.flooded, sender, copies) for sender in ("one id", "new ids", "no ids")]
        header = ["Flood", "Half of others' queries", "Its own unmarked probes", "Its marked cluster"]
        common.table(header, measure(flood, *cases), "Floods")

    if "alike" in parts:
        header = [
            "Stream",
            "Marked, %",
            "Once calibrated on it",
            "Warns",
            "Probes caught, %",
            "Blacklight marks, %",
        ]
        common.table(header, measure(alike, *[(name, options.alike) for name in ALIKE]), "Alike")
