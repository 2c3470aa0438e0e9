"""One history for all the replicas of a Ray Serve deployment, in a named actor. Only signatures travel.

The actor is detached, so it outlives each replica and each update. Whoever finds it gone starts another.
"""

import hashlib
import logging
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from depthguard.data.batch import Batch, Input
from depthguard.errors import DepthguardError, first_line
from depthguard.monitor.basis import Basis
from depthguard.monitor.marks import Marks
from depthguard.monitor.signatures import Signatures, Signer
from depthguard.monitor.store import LocalStore
from depthguard.serving.settings import Settings

NAMESPACE = "depthguard"

_CALL_SECONDS = 120  # enough for an actor to start. No answer waits that long
_CLOSING_SECONDS = 10

_log = logging.getLogger("depthguard")


class SharedStore:
    """A replica's way to the actor. ``application`` is Serve's name for what the deployment is part of."""

    patience = 1.0

    _basis: Basis
    _signer: Signer

    def __init__(self, settings: Settings, application: str) -> None:
        self._settings = settings
        self._application = application
        self._actor: Any = None

    def open(self, basis: Basis) -> None:
        """A bad file stops the replica from starting, and a store that is down does not."""
        self._basis = basis
        try:
            self._connect()
        except RayError as error:
            _log.error("cannot reach the monitor's store (%s): answers go on without it", first_line(error))

    def observe(self, batch: Batch, p_values: np.ndarray) -> Marks:
        if self._actor is not None:
            try:
                return self._observe(batch, p_values)
            except RayActorError:
                self._actor = None

        self._connect()
        return self._observe(batch, p_values)

    def counts(self) -> dict[str, int]:
        return {} if self._actor is None else _result(self._actor.counts.remote())

    def close(self) -> None:
        if self._actor is not None:
            _result(self._actor.save.remote(), _CLOSING_SECONDS)

    def _observe(self, batch: Batch, p_values: np.ndarray) -> Marks:
        senders = [Input(one.n_readings, client=one.client, tenant=one.tenant) for one in batch.inputs]

        return _result(self._actor.observe_signed.remote(self._signer.sign(batch.pixels), senders, p_values))

    def _connect(self) -> None:
        """Each new actor is asked for its signer, since it may have another key."""
        options = {"namespace": NAMESPACE, "lifetime": "detached", "get_if_exists": True, "num_cpus": 0}
        actor_class = ray.remote(_Actor).options(name=self._name(), **options)
        actor = actor_class.remote(self._settings.history_limits, self._settings.history_path)

        self._signer = deepcopy(_result(actor.open.remote(self._basis)))
        _result(actor.resize.remote(self._basis, self._settings.history_limits))
        self._actor = actor

    def _name(self) -> str:
        """A deployment that is given another file gets another actor."""
        name = f"history/{self._application}/{self._settings.name}"
        place = self._settings.history or self._settings.log

        return name if place is None else f"{name}/{hashlib.sha256(bytes(place)).hexdigest()[:8]}"


class _Actor(LocalStore):
    def observe_signed(self, signatures: Signatures, inputs: Sequence[Input], p_values: np.ndarray) -> Marks:
        """Ray's arrays are read-only, and for those the kernels would be compiled again."""
        return super().observe_signed(deepcopy(signatures), inputs, p_values.copy())


def _result(call: Any, seconds: float = _CALL_SECONDS) -> Any:
    try:
        return ray.get(call, timeout=seconds)
    except RayTaskError as error:
        if isinstance(error.cause, DepthguardError):
            raise error.cause from None
        raise
