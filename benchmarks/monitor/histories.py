"""Filling the monitor's history without images."""

import numpy as np
import torch

import depthguard as dg
from depthguard.api.guard import fitted
from depthguard.monitor.basis import Basis
from depthguard.monitor.history import History
from depthguard.monitor.settings import MonitorSettings
from depthguard.monitor.signatures import Signatures


def random_signatures(like: Signatures, count: int, random: np.random.Generator) -> Signatures:
    bits = random.integers(0, 2**64, (count, *like.bits.shape[1:]), np.uint64)
    return Signatures(bits, random.integers(0, 2**63, count))


def full_history(guard: dg.Guard, settings: MonitorSettings) -> History:
    """Each query is unlike the others, and has a client of its own."""
    history = History(Basis.of(fitted(guard)), settings)
    like = history.signer.sign(torch.zeros(1, 3, 32, 32))

    count = settings.capacity
    filler = random_signatures(like, count, np.random.default_rng(0))
    history.observe(filler, np.ones(count), np.arange(count).tolist())

    return history
