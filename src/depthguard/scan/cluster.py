"""A scan on Ray Data, over a pool of actors that each hold the guard."""

import logging
import pickle
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from depthguard.api.guard import Guard
from depthguard.errors import DepthguardError, first_line, import_extra
from depthguard.monitor.signatures import Signer
from depthguard.scan.listing import Item
from depthguard.scan.ray_connection import connected
from depthguard.scan.scoring import Scanned, scan_items

_Scan = Callable[[Guard, list[Item]], Iterator[Scanned]]

_CHUNK = 128  # items in a task, which is the work that a dead worker loses


def scan_rows(
    load_guard: Callable[[], Guard],
    items: Iterable[Item],
    address: str | None,
    *,
    explain: bool = False,
    gpu: bool = False,
    signer: Signer | None = None,
) -> Iterator[Scanned]:
    """The rows of a plain scan, in order. Each actor takes one GPU, or else one CPU."""
    chunks = _chunks(items)
    first = next(chunks, None)
    if first is None:
        return

    scan = partial(scan_items, explain=explain, signer=signer)
    with connected(address):
        errors = import_extra("ray.exceptions", "ray")
        try:
            for output in _dataset(load_guard, chain([first], chunks), scan, gpu).iter_rows():
                answer = pickle.loads(output["rows"])
                if isinstance(answer, str):
                    raise DepthguardError(answer)
                yield from answer
        except errors.RayError as error:
            cause = first_line(getattr(error, "cause", None) or error)
            raise DepthguardError(
                f"the scan failed on Ray ({cause}): check the workers' logs and memory, then use --resume"
            ) from error


def _chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, _CHUNK)):
        yield chunk


def _dataset(load_guard: Callable[[], Guard], chunks: Iterable[list[Item]], scan: _Scan, gpu: bool) -> Any:
    """Items and rows travel pickled, a chunk in a cell, so that no value is changed by a column's type."""
    ray = import_extra("ray", "ray")
    ray_data = import_extra("ray.data", "ray")
    arrow = import_extra("pyarrow", "ray")
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)

    n_workers = int(ray.cluster_resources().get("GPU" if gpu else "CPU", 0))
    if gpu and not n_workers:
        raise DepthguardError("the Ray cluster has no GPU: add a node that has one, or use --device cpu")

    # The object store spills to disk, so memory does not grow with the number of items.
    blocks = [ray.put(arrow.table({"items": [pickle.dumps(chunk)]})) for chunk in chunks]
    dataset = ray_data.from_arrow_refs(blocks)
    dataset.context.enable_progress_bars = False
    dataset.context.execution_options.preserve_order = True

    fewest_actors = max(min(n_workers, len(blocks)), 1)
    resources = {"num_gpus": 1} if gpu else {"num_cpus": 1}

    return dataset.map_batches(
        _Scanner,
        fn_constructor_args=(load_guard, scan),
        batch_size=1,
        batch_format="pyarrow",
        compute=ray_data.ActorPoolStrategy(min_size=fewest_actors, max_size=len(blocks)),
        **resources,
    )


class _Scanner:
    """An actor. It loads the guard for its first chunk, and answers with rows or else an error's text."""

    def __init__(self, load_guard: Callable[[], Guard], scan: _Scan) -> None:
        self._load_guard = load_guard
        self._scan_items = scan
        self._guard: Guard | None = None

    def __call__(self, table: Any) -> dict[str, list[bytes]]:
        chunks = map(pickle.loads, table["items"].to_pylist())
        return {"rows": [pickle.dumps(self._scan(chunk)) for chunk in chunks]}

    def _scan(self, items: list[Item]) -> list[Scanned] | str:
        if self._guard is None:
            try:
                self._guard = self._load_guard()
            except (DepthguardError, OSError) as error:
                return f"a Ray worker cannot load the guard, which every node must reach: {error}"

        return list(self._scan_items(self._guard, items))
