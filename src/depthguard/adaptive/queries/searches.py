"""The steps of Square, NES and HopSkipJump in L∞, asked one query at a time.

The moves are those of ``attacks/``. Between them, a sender can disguise, repeat and interrupt its queries.
After each step, a search offers its best candidate for a real try. Square and NES read the logits and the
guard's score. HopSkipJump reads labels and flags only.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from depthguard.adaptive.queries.disguises import gaussian_field
from depthguard.adaptive.queries.oracle import Answer
from depthguard.adaptive.queries.runs import Asking, Run
from depthguard.adaptive.queries.sender import Sender
from depthguard.adaptive.queries.tries import Tries
from depthguard.attacks.grids import magnification
from depthguard.attacks.hopskipjump import voted_normal
from depthguard.attacks.nes import ascend
from depthguard.attacks.square import repaint, stripes
from depthguard.numerics.noise import Noise
from depthguard.numerics.norms import INF, direction

Search = Callable[[Sender, Tries, int], Run]

_FIRST_AREA = 0.3  # of the image
_LAST_AREA = 0.01
_STALE = 15  # failed steps, after which a noisy best is measured again

_NES_PAIRS = 8
_NES_SIGMA = 2 / 255
_NES_STEP = 0.35  # of the budget
_MOMENTUM = 0.85

_HOP_PROBES = 30
_HOP_RADIUS = 0.3  # of a probe, as a share of the perturbation's size
_HALVINGS = 5


def square(sender: Sender, tries: Tries, queries: int) -> Run:
    """Repaint one square at a time, and keep what helps. The squares shrink as the queries run out."""
    x = sender.x
    radius = torch.full((1, 1, 1, 1), sender.eps)

    delta = sender.eps * stripes(x, Noise(torch.randint(2**62, (1,), generator=sender.rng)))
    best = yield from sender.probe((x + delta).clamp(0, 1))
    failures = 0

    while not tries.are_hopeless:
        if sender.move_on() or (sender.noise and failures >= _STALE):
            best = yield from sender.probe((x + delta).clamp(0, 1))
            failures = 0

        area = _FIRST_AREA * (_LAST_AREA / _FIRST_AREA) ** math.sqrt(sender.sent / queries)
        side = round(math.sqrt(area * x.shape[2] * x.shape[3]))
        proposal = repaint(x, delta, radius, side, torch.rand(1, 5 + x.shape[1], generator=sender.rng))

        answer = yield from sender.probe((x + proposal).clamp(0, 1))
        failures += 1
        if tries.loss(answer) < tries.loss(best):
            delta = proposal
            best = answer
            failures = 0

        yield from tries.offer((x + delta).clamp(0, 1), best)


def nes(sender: Sender, tries: Tries, queries: int) -> Run:
    """Signed steps down a gradient that pairs of probes estimate. A pair shares its view."""
    x = sender.x
    current = x
    velocity = torch.zeros_like(x)
    is_wrong = False

    while not tries.are_hopeless:
        gradient = torch.zeros_like(x)
        for _ in range(_NES_PAIRS):
            sender.move_on()
            move = _NES_SIGMA * _random_move(sender)
            ahead = yield from sender.probe(current + move)
            view = sender.view
            behind = yield from sender.probe(current - move)
            if sender.view is view:
                gradient += _rise(behind, ahead, tries.depth, is_wrong) * move

        current, velocity = ascend(x, current, velocity, -gradient, INF, sender.eps, _NES_STEP, _MOMENTUM)

        answer = yield from sender.probe(current)
        is_wrong = answer.wrong
        yield from tries.offer(current, answer)


def hopskipjump(sender: Sender, tries: Tries, queries: int) -> Run:
    """Walk along the boundary towards the image. Each step also tries the budget's nearest corner."""
    x = sender.x
    delta = yield from _wrong_start(sender)
    normal = torch.zeros_like(x)
    step = 0

    while not tries.are_hopeless:
        step += 1
        sender.move_on()
        delta = yield from _to_boundary(sender, delta)
        normal = _MOMENTUM * normal + (yield from _estimate_normal(sender, delta))

        length = delta.abs().max() / math.sqrt(step)
        for backoff in range(_HALVINGS):
            hop = delta + length / 2**backoff * normal.sign()
            if (yield from sender.probe(x + hop)).wrong:
                delta = hop
                break

        corner = (x + sender.eps * delta.sign()).clamp(0, 1)
        answer = yield from sender.probe(corner)
        yield from tries.offer(corner, answer)


SEARCHES: dict[str, Search] = {"square": square, "nes": nes, "hopskipjump": hopskipjump}


def _rise(start: Answer, end: Answer, depth: float, with_score: bool) -> float:
    margin = end.margin - start.margin
    if with_score and start.wrong and end.wrong:
        return end.excess - start.excess + depth * margin

    return depth * margin


def _random_move(sender: Sender) -> Tensor:
    """Gaussian noise with a deviation of 1, drawn on a grid of about 32×32."""
    return gaussian_field(sender.x, magnification(sender.x), sender.rng)


def _wrong_start(sender: Sender) -> Asking[Tensor]:
    """Random corners of ever larger balls, until one gets a wrong label."""
    radius = sender.eps
    while True:
        sender.move_on()
        delta = radius * _random_move(sender).sign()
        if (yield from sender.probe(sender.x + delta)).wrong:
            return delta

        radius = min(1.1 * radius, 1)


def _to_boundary(sender: Sender, delta: Tensor) -> Asking[Tensor]:
    """Bisect on the size to which ``delta`` is clipped, and stay on the wrong side."""
    low = 0.0
    high = float(delta.abs().max())

    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        if (yield from sender.probe(sender.x + delta.clamp(-middle, middle))).wrong:
            high = middle
        else:
            low = middle

    return delta.clamp(-high, high)


def _estimate_normal(sender: Sender, delta: Tensor) -> Asking[Tensor]:
    """The mean of random moves, each signed by whether it gets a wrong label. Its length is 1."""
    moves = []
    votes = []

    for _ in range(_HOP_PROBES):
        radius = _HOP_RADIUS * float(delta.abs().max())
        moves.append(_random_move(sender))
        answer = yield from sender.probe(sender.x + delta + radius * moves[-1])
        votes.append(1.0 if answer.wrong else -1.0)

    signs = torch.tensor(votes)
    stacked = torch.stack(moves)

    return direction(
        voted_normal(torch.tensordot(signs, stacked, 1), stacked.sum(0), signs.sum(), len(votes)), 2
    )
