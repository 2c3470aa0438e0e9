"""The test by links: near-duplicates form clusters, and a cluster of too many distinct images is probing."""

from dataclasses import dataclass

import numpy as np

from depthguard.monitor.queries import Queries
from depthguard.monitor.search import Search
from depthguard.monitor.signatures import DISGUISED
from depthguard.monitor.threshold import Threshold
from depthguard.numerics.noise import derive_key

# The key picks the size at which each cluster is marked, so an attacker cannot count up to it.
MARKING_SIZES = range(12, 20)

# A client that sent this many of a marked cluster's images, as this share of its queries, is probing too.
# An honest client that sent one copy is not, nor is a gateway with one attacker among many users.
_OWN_VARIANTS = 8
_OWN_SHARE = 0.05

_ID_BITS = 53  # which JSON and spreadsheets hold exactly


@dataclass(frozen=True)
class Arrival:
    """``tenant`` and ``client`` are keyed hashes."""

    serial: int
    tenant: int
    client: int
    time: float


@dataclass(frozen=True)
class Placing:
    cluster: int
    is_marked: bool
    is_repeat: bool = False
    is_novel: bool = False  # like nothing before it


def place(search: Search, row: int, query: Arrival, digest: int, threshold: Threshold) -> Placing:
    """Put one reading in its cluster, and remember it unless it is a repeat. It needs room for two."""
    queries = search.queries
    bits = search.bits[row]
    digest ^= query.tenant  # which is keyed, so no repeat or cluster's id crosses tenants

    repeats = np.flatnonzero(queries["digest"] == digest)
    if len(repeats):
        return Placing(
            int(queries["cluster"][repeats[0]]), bool(queries["marked"][repeats[0]]), is_repeat=True
        )

    columns, similarities = search.similar_to(row)
    linked = columns[similarities > threshold.at(queries.held_by_tenant[query.tenant])]

    if not len(linked):
        cluster = derive_key(digest, query.serial) % (2**_ID_BITS - 1) + 1
        queries.append(bits[0], digest=digest, cluster=cluster, marked=False, **vars(query))
        return Placing(cluster, is_marked=False, is_novel=True)

    cluster = _merge(queries, linked)
    queries.append(bits[0], digest=digest, cluster=cluster, marked=False, **vars(query))

    is_marked = _mark_if_probing(queries, cluster, query)
    if is_marked:
        queries.append(bits[DISGUISED], digest=digest, cluster=cluster, marked=True, **vars(query))

    return Placing(cluster, is_marked)


def is_prober(queries: Queries, cluster: int, client: int) -> bool:
    """Whether the client has made enough of this marked cluster to be marked with it."""
    is_own = queries["client"] == client
    is_member = queries["cluster"] == cluster

    variants = queries.count_images(is_own & is_member)
    others = np.count_nonzero(is_own & ~is_member)

    return variants >= max(_OWN_VARIANTS, _OWN_SHARE * (variants + others))


def _merge(queries: Queries, linked: np.ndarray) -> int:
    """Join the clusters of these entries, under the id of the earliest one, or the earliest marked one."""
    clusters = queries["cluster"]
    cluster = int(clusters[linked[queries["marked"][linked].argmax()]])

    for other in set(clusters[linked].tolist()) - {cluster}:
        clusters[clusters == other] = cluster

    return cluster


def _mark_if_probing(queries: Queries, cluster: int, query: Arrival) -> bool:
    members = queries["cluster"] == cluster

    if not (queries["marked"] & members).any():
        marking_size = MARKING_SIZES[derive_key(query.tenant, cluster) % len(MARKING_SIZES)]
        if queries.count_images(members) < marking_size:
            return False

    # No member expires while the attack goes on.
    queries["marked"][members] = True
    queries["time"][members] = query.time

    return True
