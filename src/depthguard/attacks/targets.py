"""Aiming an attack at one class."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import torch
from torch import Tensor

from depthguard.attacks.problem import Problem
from depthguard.errors import DepthguardError
from depthguard.models.guarded import is_among
from depthguard.specs import Reader

_RULES = ("next", "random", "likeliest", "least-likely")

Target = Annotated[
    int | str,
    Reader(
        "a class index, or one of " + ", ".join(_RULES),
        lambda text: text.lower() if text.lower() in _RULES else int(text),
        lambda value: value in _RULES or value >= 0,
    ),
]


def aimed(
    problem: Problem, target: int | str | None, confidence: float, protected: Sequence[int] = ()
) -> Problem:
    """The same images, which now count as fooling only with this class and this margin in the logits."""
    classes = None if target is None else _classes(problem, target, protected)
    return replace(problem, target=classes, confidence=confidence)


def _classes(problem: Problem, target: int | str, protected: Sequence[int]) -> Tensor:
    logits = problem.model(problem.x)
    y = problem.y
    count = logits.shape[1]

    if isinstance(target, int):
        if target >= count:
            raise DepthguardError(f"target={target} is not a class of this model: give 0 to {count - 1}")
        if target in protected:
            raise DepthguardError(f"target={target} is protected, and attacks lead out of it: give another")
        return y.new_full(y.shape, target)

    # Each row's possible targets, starting after its own class.
    others = (y[:, None] + torch.arange(1, count, device=y.device)) % count
    is_open = ~is_among(others.flatten(), protected).view_as(others)
    n_open = count - max(len(protected), 1)
    others = others.gather(1, is_open.byte().argsort(dim=1, descending=True, stable=True)[:, :n_open])

    if target == "next":
        choice = torch.zeros_like(y)
    elif target == "random":
        choice = problem.noise.integers(n_open, (), "target")
    else:
        choice = (logits if target == "likeliest" else -logits).gather(1, others).argmax(1)

    return others.gather(1, choice[:, None])[:, 0]
