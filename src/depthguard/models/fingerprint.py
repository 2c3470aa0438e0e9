"""A digest that tells whether two models hold the same weights."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from depthguard.models.transformers_4 import state_in_old_order


def fingerprint(model: nn.Module) -> str:
    """SHA-256 over the shapes and values of the model's state, in the model's order.

    Names are left out, so wrapping a model changes nothing. So are counters, such as the number of
    batches that a batch norm has seen.
    """
    return _digest(_unpacked(model.state_dict().values()))


def has_fingerprint(model: nn.Module, expected: str) -> bool:
    if fingerprint(model) == expected:
        return True

    # Guards of format version 1 left out the weights that a quantised layer packs.
    plain = [value for value in model.state_dict().values() if torch.is_tensor(value)]
    if _digest(plain) == expected:
        return True

    return hasattr(model, "_weight_conversions") and _digest(state_in_old_order(model)) == expected


def _unpacked(values: Iterable[Any]) -> Iterator[Tensor]:
    """A quantised linear layer holds its weight and bias as a tuple."""
    for value in values:
        if isinstance(value, tuple | list):
            yield from _unpacked(value)
        elif torch.is_tensor(value):
            yield value


def _digest(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()

    for tensor in tensors:
        is_counter = not tensor.is_floating_point() and not tensor.ndim
        if not is_counter:
            values = tensor.dequantize() if tensor.is_quantized else tensor.detach()
            digest.update(repr(tuple(tensor.shape)).encode())
            digest.update(values.cpu().float().contiguous().numpy().tobytes())

    return digest.hexdigest()
