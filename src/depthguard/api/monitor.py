"""A guard with a memory."""

import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np

from depthguard.api.guard import Guard, check_batches, fitted
from depthguard.data.batch import Batch
from depthguard.data.loading import stream_batches
from depthguard.errors import DepthguardError
from depthguard.guard.verdicts import Verdicts
from depthguard.monitor.basis import Basis
from depthguard.monitor.history import History, Id
from depthguard.monitor.settings import MonitorSettings
from depthguard.monitor.signatures import Signatures


@dataclass(frozen=True, kw_only=True)
class MonitoredVerdicts(Verdicts):
    """What ``Monitor.check`` found: the guard's verdicts, unchanged, and one more array.

    Attributes:
        probing: Whether the image, or its client, is part of what looks like a query attack.

    Example:
        >>> verdicts = monitor.check(images)
        >>> refused = verdicts.flagged | verdicts.probing
    """

    probing: np.ndarray


class Monitor:
    """Marks the queries of an attacker who sends many variants of an image, and watches the answers.

    It remembers a keyed signature of each query, and no pixels. Threads may share it.

    Args:
        guard: A fitted guard. Assign another to ``monitor.guard``, and the history goes on.
        false_marks: The share of honest images that may be marked.
        capacity: The most queries to remember, over all clients and tenants.
        lifetime: The seconds after which a query, a client or a mark that has not been seen is forgotten.

    Example:
        >>> monitor = Monitor(guard)
        >>> monitor.check(images, client="alice").probing
    """

    def __init__(
        self,
        guard: Guard,
        *,
        false_marks: float = MonitorSettings.false_marks,
        capacity: int = MonitorSettings.capacity,
        lifetime: float = MonitorSettings.lifetime,
    ) -> None:
        if not isinstance(guard, Guard):
            raise DepthguardError(
                f"a monitor needs a Guard, not a {type(guard).__name__}: fit one, or open one with Guard.load"
            )

        self.guard: Guard = guard
        self._fitted = fitted(guard)
        self._history = History(Basis.of(self._fitted), MonitorSettings(false_marks, capacity, lifetime))
        self._lock = threading.Lock()

    def check(
        self,
        images: Any,
        client: Any = None,
        *,
        tenant: Any = None,
        fpr: float | None = None,
        explain: bool = False,
    ) -> MonitoredVerdicts:
        """Give the guard's verdicts and ``probing`` for each image, and remember the images in their order.

        Args:
            images: As for ``Guard.check``. A call that fails remembers none of them.
            client: Who sent them: a string or a whole number, or one for each image. None or "" is
                nobody known.
            tenant: Likewise. Images are only compared with those of the same tenant.
            fpr: As for ``Guard.check``. It changes ``flagged``, and not ``probing``.
            explain: As for ``Guard.check``.

        Example:
            >>> verdicts = monitor.check(images, client=account_id)
            >>> refused = verdicts.flagged | verdicts.probing
        """
        guard = self.guard
        parts = fitted(guard)

        # A probe may hide in any reading, so all are signed.
        signed = []
        counts: list[int] = []

        def signing() -> Iterator[Batch]:
            for batch in stream_batches(images, parts.classifier):
                signed.append(self._history.signer.sign(batch.pixels))
                counts.extend(batch.counts)
                yield batch

        verdicts = check_batches(guard, signing(), fpr, explain)
        clients = one_for_each(client, len(verdicts), "client")
        tenants = one_for_each(tenant, len(verdicts), "tenant")

        with self._lock:
            if parts is not self._fitted:
                self._history.adopt(Basis.of(parts))
                self._fitted = parts
            marks = self._history.observe(
                Signatures.join(signed), verdicts.p_value, clients, tenants=tenants, counts=counts
            )

        return MonitoredVerdicts(**vars(verdicts), probing=marks.probing)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the history. It holds the key of the signatures, so keep it as secret as the guard.

        Args:
            path: The safetensors file to write. A save that fails leaves an earlier file whole.

        Example:
            >>> monitor.save("history.safetensors")
        """
        with self._lock:
            self._history.save(path)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        guard: Guard,
        *,
        false_marks: float = MonitorSettings.false_marks,
        capacity: int = MonitorSettings.capacity,
        lifetime: float = MonitorSettings.lifetime,
    ) -> Self:
        """A monitor that goes on from a saved history.

        Args:
            path: A file that ``save`` wrote.
            guard: The guard of that time, or one that was renewed or refitted since.
            false_marks: As for ``Monitor``. The file holds no settings.
            capacity: Likewise.
            lifetime: Likewise.

        Example:
            >>> monitor = Monitor.load("history.safetensors", guard)
        """
        monitor = cls(guard, false_marks=false_marks, capacity=capacity, lifetime=lifetime)
        monitor._history.restore(path)

        return monitor


def monitor_of(guard: Guard, history: Any) -> Monitor:
    """A monitor with this history, which may be a baseline's. It is not part of the public API."""
    monitor = Monitor(guard)
    monitor._history = history

    return monitor


def one_for_each(ids: Any, n_images: int, name: str) -> list[Id]:
    if hasattr(ids, "tolist"):
        ids = ids.tolist()
    if not isinstance(ids, list | tuple | range):
        ids = [ids] * n_images

    if len(ids) != n_images:
        raise DepthguardError(f"{len(ids)} {name} ids for {n_images} images: give one, or one for each image")

    for one in ids:
        if not isinstance(one, str | Integral | None):
            raise DepthguardError(f"a {name} id is a {type(one).__name__}: give a string or a whole number")

    return [None if one == "" else one for one in ids]
