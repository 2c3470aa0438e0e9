"""Gradients with respect to a model's input."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from depthguard.errors import DepthguardError, first_line


class NoGradients(DepthguardError):
    """As opposed to a model that fails altogether, such as an endpoint that is down."""


def input_gradient(value: Tensor, x: Tensor, *, keep: bool = False, differentiable: bool = False) -> Tensor:
    """Each row's gradient with respect to its image. The model's own ``.grad`` fields are not touched.

    ``keep`` retains the graph for another gradient. With ``differentiable``, the result has a graph too.
    """
    with refusing_gradients():
        (gradient,) = torch.autograd.grad(
            value, x, torch.ones_like(value), retain_graph=keep or differentiable, create_graph=differentiable
        )

    return gradient


@contextmanager
def refusing_gradients(are_wanted: bool = True) -> Iterator[None]:
    """An error of torch's in this block means that the model gives no gradients, unless memory ran out."""
    try:
        yield
    except RuntimeError as error:
        if not are_wanted or is_out_of_memory(error):
            raise
        raise no_gradients(first_line(error)) from error


def is_out_of_memory(error: BaseException) -> bool:
    """Only a GPU's allocator raises a class of its own. The CPU's, oneDNN and cuDNN say so in words."""
    words = "can't allocate memory|not enough memory|out of memory|bad_alloc|ALLOC_FAILED|create a primitive$"

    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(re.search(words, str(error)))


def with_gradient_of(value: Tensor, other: Tensor) -> Tensor:
    """Exactly ``value``, through which gradients pass as they do through ``other``."""
    return value + (other - other.detach()).nan_to_num(0)


def no_gradients(reason: str) -> NoGradients:
    return NoGradients(
        f"the model gives no gradients ({reason}): use a detector that can do without, such as fusion or "
        "hamper with --adversarial files, and attacks that need none, such as square; or let attacks take "
        "them from a similar PyTorch model, with --stand-in (stand_in=)"
    )
