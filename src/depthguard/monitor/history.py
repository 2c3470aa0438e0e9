"""The stateful half of the monitor: what was asked before, and by whom."""

import math
import os
import time
from collections.abc import Collection, Sequence, Set
from pathlib import Path
from typing import Self

import numpy as np

from depthguard.atomic import replacing
from depthguard.data.batch import Input
from depthguard.monitor import file
from depthguard.monitor.basis import Basis
from depthguard.monitor.bets import Bets
from depthguard.monitor.clients import Clients
from depthguard.monitor.clusters import Arrival, Placing, is_prober, place
from depthguard.monitor.eviction import survivors
from depthguard.monitor.marks import CLIENT, LINKS, Marks
from depthguard.monitor.queries import FIELDS, Queries
from depthguard.monitor.search import Search
from depthguard.monitor.settings import MonitorSettings
from depthguard.monitor.signatures import Signatures, Signer
from depthguard.monitor.threshold import Threshold, warn_of_limits
from depthguard.numerics.noise import derive_key

Id = str | int | None

_QUERIES_PER_CLIENT = 4  # of the capacity, for each client that is remembered

# Forgetting moves the whole table, so it takes this share of the capacity or of the lifetime at once.
_SWEEP = 1 / 32

_ENTRIES_OF_A_MARK = 128


class History:
    """It is not thread-safe. It can be copied and pickled, and so can all that goes in and comes out."""

    def __init__(self, basis: Basis, settings: MonitorSettings) -> None:
        self.settings = settings
        self.signer = Signer(basis.key)

        self._queries = Queries(settings.capacity)
        self._clients = Clients(settings.capacity // _QUERIES_PER_CLIENT)
        self._serial = 0
        self._oldest = math.inf  # no entry's time is earlier

        self.adopt(basis)

    def adopt(self, basis: Basis) -> None:
        """Go on with a renewed or refitted guard. The signer stays, and so does all that is remembered."""
        warn_of_limits(basis.likeness, self.settings.false_marks, self.settings.capacity)

        self.threshold = Threshold.of(basis.likeness, self.settings.false_marks)
        self._bets = Bets.of(basis.calibration_sizes, self.settings.false_marks)

    def observe(
        self,
        signatures: Signatures,
        p_values: np.ndarray,
        clients: Sequence[Id] | None = None,
        now: float | None = None,
        tenants: Sequence[Id] | None = None,
        counts: Sequence[int] | np.ndarray | None = None,
    ) -> Marks:
        """Remember these images, one after another. ``now`` is in seconds since the epoch.

        ``signatures`` hold ``counts`` readings of each image in turn, by default one.
        """
        n_images = len(p_values)
        clients = [None] * n_images if clients is None else clients
        tenants = [None] * n_images if tenants is None else tenants
        counts = [1] * n_images if counts is None else counts
        assert len(clients) == len(tenants) == len(counts) == n_images and sum(counts) == len(signatures)

        now = time.time() if now is None else now
        self._expire(now)

        arrivals = [self._query(tenant, client, now) for tenant, client in zip(tenants, clients, strict=True)]
        row_tenants = np.array([query.tenant for query in arrivals], np.int64).repeat(counts)
        search = Search(self._queries, signatures.bits.copy(), row_tenants)

        tests = np.full(n_images, "", object)
        clusters = np.zeros(n_images, np.int64)
        readings = np.zeros(n_images, np.int64)

        start = 0
        for image, query in enumerate(arrivals):
            rows = range(start, start + counts[image])
            placings = [self._place(search, row, query, int(signatures.digests[row])) for row in rows]
            start = rows.stop

            is_marked = [placing.is_marked for placing in placings]
            readings[image] = is_marked.index(True) if any(is_marked) else 0
            clusters[image] = placings[readings[image]].cluster

            if clients[image] is not None and self._test_client(query, placings, p_values[image]):
                tests[image] = CLIENT
            if any(is_marked):
                tests[image] = LINKS

        return Marks(tests != "", tests, clusters, readings)

    def observe_inputs(
        self, signatures: Signatures, inputs: Sequence[Input], p_values: np.ndarray, now: float | None = None
    ) -> Marks:
        """The same for a batch's inputs, which name their senders."""
        clients = [one.client for one in inputs]
        tenants = [one.tenant for one in inputs]

        return self.observe(signatures, p_values, clients, now, tenants, [one.n_readings for one in inputs])

    def counts(self) -> dict[str, int]:
        """The ``queries`` and ``clients`` remembered, and the ``marked_clusters`` and ``marked_clients``."""
        return {
            "queries": self._queries.count_images(),
            "clients": len(self._clients.records),
            "marked_clusters": len(np.unique(self._queries["cluster"][self._queries["marked"]])),
            "marked_clients": len(self._clients.marks),
        }

    def to_bytes(self) -> bytes:
        """The content of a history file."""
        return file.encode(self._tables(self._queries.arrays(), self._clients))

    def marks_to_bytes(self, clusters: Collection[int]) -> bytes:
        """A small history file, with the newest entries of these clusters, and the marked clients."""
        newest = [
            np.flatnonzero(self._queries["cluster"] == cluster)[-_ENTRIES_OF_A_MARK:] for cluster in clusters
        ]
        rows = np.sort(np.concatenate([np.empty(0, np.int64), *newest]))
        queries = {name: values[..., rows] for name, values in self._queries.arrays().items()}

        return file.encode(self._tables(queries, Clients(0)))

    def add_marks(self, path: Path) -> None:
        """Take in the marks of a history file with the same key, such as ``marks_to_bytes`` gives."""
        tables = file.read(path, self._tables(self._queries.arrays(), Clients(0)))
        if tables["history"]["key"].tolist() != [self.signer.key]:
            return

        self._clients.restore(Clients(0).arrays(), tables["marked_clients"])

        queries = self._queries
        is_marked = tables["queries"]["marked"]
        theirs = {name: values[..., is_marked] for name, values in tables["queries"].items()}
        shared = np.isin(queries["digest"], theirs["digest"])
        queries["marked"][np.isin(queries["cluster"], queries["cluster"][shared])] = True

        new = np.flatnonzero(~np.isin(theirs["digest"], queries["digest"]))
        _, images = np.unique(theirs["serial"][new], return_inverse=True)
        first = self._serial + 1
        self._serial += len(new)

        for row, image in zip(new, images, strict=True):
            entry = {name: theirs[name][row].item() for name in FIELDS} | {"serial": first + image}
            self._make_room(entry["time"])
            queries.append(theirs["bits"][:, row], **entry)

    @property
    def marked_clients(self) -> Set[int]:
        return self._clients.marks.keys()

    def save(self, path: str | os.PathLike[str]) -> None:
        with replacing(path) as draft:
            draft.write(self.to_bytes())

    @classmethod
    def load(cls, path: str | os.PathLike[str], basis: Basis, settings: MonitorSettings) -> Self:
        history = cls(basis, settings)
        history.restore(path)

        return history

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Fill a new history from a file. What does not fit is forgotten as a full history forgets."""
        tables = file.read(Path(path), self._tables(self._queries.arrays(), Clients(0)))
        if len(tables["history"]["key"]) != 1:
            raise file.HISTORY_FILE.damaged(Path(path), "it does not have one key")

        self.signer = Signer(int(tables["history"]["key"][0]))
        self._serial = int(tables["history"]["serial"][0])

        self._queries.replace(tables["queries"], survivors(tables["queries"], self.settings.capacity))
        self._oldest = self._queries["time"].min(initial=math.inf)
        self._clients.restore(tables["clients"], tables["marked_clients"])

    def _tables(self, queries: dict[str, np.ndarray], clients: Clients) -> file.Tables:
        return {
            "history": {
                "key": np.array([self.signer.key], np.int64),
                "serial": np.array([self._serial], np.int64),
            },
            "queries": queries,
            "clients": clients.arrays(),
            "marked_clients": self._clients.mark_arrays(),
        }

    def _query(self, tenant: Id, client: Id, now: float) -> Arrival:
        """Queries without a client count as one sender's, when room is shared out."""
        self._serial += 1
        tenant_hash = derive_key(self.signer.key, _text(tenant))

        return Arrival(self._serial, tenant_hash, derive_key(tenant_hash, _text(client)), now)

    def _place(self, search: Search, row: int, query: Arrival, digest: int) -> Placing:
        self._make_room(query.time)
        return place(search, row, query, digest, self.threshold)

    def _make_room(self, time: float) -> None:
        """For two entries of that time."""
        queries = self._queries
        if len(queries) + 2 > queries.capacity:
            queries.keep(survivors(queries.arrays(), math.floor((1 - _SWEEP) * queries.capacity)))

        self._oldest = min(self._oldest, time)

    def _test_client(self, query: Arrival, placings: list[Placing], p_value: float) -> bool:
        """Whether the client is marked, once this query has counted."""
        client = self._clients.visit(query.client, query.time)
        fresh = [placing for placing in placings if not placing.is_repeat]

        if fresh:
            # Near-copies share their p-value, so only the first may count against the client.
            is_novel = any(placing.is_novel for placing in fresh)
            client.turns += 1
            client.wealth = self._bets.play(client.wealth, client.turns, p_value, may_win=is_novel)

        if self._bets.is_won(client.wealth):
            client.wealth = np.zeros_like(client.wealth)
            self._clients.mark(query.client, query.time)

        for cluster in {placing.cluster for placing in fresh if placing.is_marked}:
            if is_prober(self._queries, cluster, query.client):
                self._clients.mark(query.client, query.time)

        return query.client in self._clients.marks

    def _expire(self, now: float) -> None:
        lifetime = self.settings.lifetime
        self._clients.forget_before(now - lifetime)

        if self._oldest < now - lifetime:
            self._queries.keep(self._queries["time"] >= now - (1 - _SWEEP) * lifetime)
            self._oldest = self._queries["time"].min(initial=math.inf)


def _text(name: Id) -> str | None:
    return None if name is None else str(name)
