"""DeepFool (Moosavi-Dezfooli et al. 2016): step to the nearest boundary of the linearised model.

For a rival class with logit gap f and gap gradient w, that boundary is |f| / ‖w‖_q away, where q is the
dual norm. The steps add up until the label changes.
"""

import torch
from torch import Tensor

from depthguard.attacks.problem import CLEARANCE, Budget, Problem, margin, without
from depthguard.models.gradients import input_gradient
from depthguard.numerics.norms import TINY, direction, dual, per_row, size
from depthguard.specs import Count, NonNegative, Norm


def deepfool(
    problem: Problem,
    *,
    norm: Norm = 2.0,
    eps: Budget | None = None,
    steps: Count = 50,
    rivals: Count = 9,
    overshoot: NonNegative = 0.02,
) -> Tensor:
    """``rivals`` is how many of the next most likely classes are tried; each costs a backward pass."""
    result = problem.x.clone()
    rows = torch.arange(len(result), device=result.device)

    for _ in range(steps):
        current = result[rows].requires_grad_()
        logits = problem.model(current)
        y = problem.y[rows]

        active = margin(logits.detach(), y) >= -CLEARANCE
        if not active.any():
            break

        move = _to_nearest_boundary(current, logits, y, norm, rivals)
        rows = rows[active]
        result[rows] = (current.detach() + (1 + overshoot) * move)[active].clamp(0, 1)

    return result


def _to_nearest_boundary(x: Tensor, logits: Tensor, y: Tensor, norm: float, rivals: int) -> Tensor:
    others = without(logits.detach(), y).topk(min(rivals, logits.shape[1] - 1)).indices
    gaps = logits.gather(1, others) - logits.gather(1, y[:, None])

    nearest = torch.full((len(x),), torch.inf, device=x.device)
    best = torch.zeros_like(x)
    for gap in gaps.unbind(1):
        gradient = input_gradient(gap, x, keep=True)
        # A pixel on the edge of [0, 1] cannot move outwards, so it must not count towards the step.
        gradient = gradient * torch.where(gradient > 0, x < 1, x > 0)

        distance = (2 * CLEARANCE - gap.detach()) / size(gradient, dual(norm)).clamp_min(TINY)
        best = torch.where(per_row(distance < nearest, x), gradient, best)
        nearest = torch.minimum(nearest, distance)

    return per_row(nearest.clamp_max(x[0].numel()), x) * direction(best, norm)
