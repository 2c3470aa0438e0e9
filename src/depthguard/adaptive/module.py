"""A guard as a ``torch.nn.Module``, for other people's attacks."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from depthguard.adaptive.defence import HEADROOM, Defence
from depthguard.adaptive.rejection import Logits, with_rejected_class, with_rejection_as_right
from depthguard.api.guard import Guard, fitted
from depthguard.detectors.base import Scored
from depthguard.errors import DepthguardError, warn
from depthguard.guard.fitted import FittedGuard
from depthguard.guard.verdicts import judge, passes
from depthguard.numerics.norms import to_8_bit

_OVERSHOOT = 0.5  # an attack may stray this far out of [0, 1]; further out, the images are on another scale
_HUGE = 1e18  # stands in for infinity, and still has a square in float32

# This near its threshold, as a share of the threshold plus a share of the spread, `check` settles a score.
_NEAR_THRESHOLD = 1e-4
_NEAR_SPREAD = 5e-3


def as_module(
    guard: Guard,
    fpr: float | None = None,
    *,
    labels: Any = None,
    rounded: bool = False,
    disputed: bool = False,
) -> nn.Module:
    """The model and its guard as one classifier, which foolbox, ART and AutoAttack can attack unchanged.

    It maps float N×C×H×W images in [0, 1] to the model's logits and one more, for a last class, "rejected".
    That class wins exactly where ``guard.check`` flags the image. Gradients are the detector's surrogate's.

    An untargeted attack takes "rejected" for a success. So aim at a wrong class, or give ``labels``.

    Args:
        guard: A fitted guard, which is taken as it is now. Its model is neither moved nor changed, even by
            the module's ``to``, ``train`` or a backward pass.
        fpr: Overrides the guard's false-alarm rate.
        labels: For untargeted attacks: the true class of all the images, or one for each row of every batch.
            There is then no extra class. The true one wins on a flagged image, so any error is an evasion.
        rounded: Round the images to 8 bits first, as saving them would. Gradients pass straight through.
        disputed: Reject disputed images too, so that an attack must get past both verdicts.

    Example:
        >>> module = as_module(guard)
        >>> rejected = module(images).argmax(1) == n_classes
        >>> evaded = as_module(guard, labels=labels)(attacked).argmax(1) != labels
    """
    if not isinstance(guard, Guard):
        raise DepthguardError(f"got a {type(guard).__name__}: give a fitted depthguard.Guard")

    parts = fitted(guard)
    rate = parts.checked_rate(guard.fpr if fpr is None else fpr)
    classes = None if labels is None else _checked_labels(labels, parts.record.model.n_classes)

    if not parts.detector.differentiable:
        warn(
            f"{guard.detector} has no gradient, so a gradient attack will see only the model: "
            "run an attack that needs none too, such as Square"
        )

    defence = Defence.of(guard, fpr=rate)
    if not disputed:
        defence = replace(defence, dispute_threshold=None)

    return GuardModule(parts, defence, rate, classes, rounded).eval()


class GuardModule(nn.Module):
    """The user's model is no submodule of this, so what a library does to the module cannot reach it."""

    def __init__(
        self, guard: FittedGuard, defence: Defence, rate: float, labels: Tensor | None, rounded: bool
    ) -> None:
        super().__init__()
        self._guard = guard
        self._defence = defence
        self._rate = rate
        self._labels = labels
        self._rounded = rounded

    def forward(self, x: Tensor) -> Tensor:
        classifier = self._guard.classifier
        self._check_images(x)

        images = x.to(classifier.device, torch.float32)
        if not len(images):
            return images.flatten(1)[:, :1].expand(0, self._n_outputs).to(x.device)

        batch_size = classifier.profile(x.shape[1:]).batch_size
        with_gradient = torch.is_grad_enabled() and x.requires_grad
        y = self._labels_for(images)

        outputs = []
        for start in range(0, len(images), batch_size):
            rows = slice(start, start + batch_size)
            with classifier.in_use():
                pixels = self._pixels(images[rows]).requires_grad_(with_gradient)
                logits = self._logits(pixels, images[rows], None if y is None else y[rows].clone())

            outputs.append(_Surrogate.apply(images[rows], pixels, logits) if with_gradient else logits.values)

        return torch.cat(outputs).to(x.device)

    @property
    def _n_outputs(self) -> int:
        return self._guard.record.model.n_classes + (self._labels is None)

    def _check_images(self, x: Tensor) -> None:
        shape = self._guard.classifier.preprocessing.shape
        wanted = f"give a float tensor of N×{'×'.join(map(str, shape))} pixels in [0, 1]"

        if not torch.is_tensor(x):
            raise DepthguardError(f"got a {type(x).__name__}: {wanted}")
        if not x.is_floating_point() or x.shape[1:] != shape:
            raise DepthguardError(f"got {x.dtype} images of shape {'×'.join(map(str, x.shape))}: {wanted}")

        finite = x.detach().nan_to_num(0, 0, 0)
        if ((finite < -_OVERSHOOT) | (finite > 1 + _OVERSHOOT)).any():
            raise DepthguardError(
                f"the images range from {finite.min():.3g} to {finite.max():.3g}: {wanted}, and turn off "
                "the library's preprocessing, since the guard normalises them"
            )

    def _labels_for(self, images: Tensor) -> Tensor | None:
        if self._labels is None:
            return None

        if self._labels.ndim and len(self._labels) != len(images):
            raise DepthguardError(
                f"{len(self._labels)} labels for a batch of {len(images)}: if the attack splits its batch, "
                "attack one class at a time, with labels= that class"
            )

        return self._labels.to(images.device).expand(len(images))

    def _pixels(self, images: Tensor) -> Tensor:
        """A copy, outside the caller's graph."""
        pixels = images.detach().nan_to_num(0, 0, 0).clamp(0, 1).contiguous()

        return to_8_bit(pixels) if self._rounded else pixels

    def _logits(self, pixels: Tensor, images: Tensor, y: Tensor | None) -> Logits:
        scored = self._guard.scorer.score(self._guard.classifier, pixels)
        excess = self._defence.excess(scored) - HEADROOM

        is_image = images.detach().isfinite().flatten(1).all(1)
        flagged = self._is_rejected(pixels, scored, excess.detach()) | ~is_image

        excess = (
            excess.clamp(-_HUGE, _HUGE)
            if self._guard.detector.differentiable
            else excess.detach().clamp(-_HUGE, _HUGE)
        )
        logits = scored.logits.nan_to_num(0).clamp(-_HUGE, _HUGE)

        if y is None:
            return with_rejected_class(logits, excess, flagged)

        return with_rejection_as_right(logits, excess, flagged, y)

    def _is_rejected(self, pixels: Tensor, scored: Scored, excess: Tensor) -> Tensor:
        """A score's last digits depend on the batch, and attacks end just where those decide."""
        is_rejected = (excess > 0) | ~scored.logits.isfinite().all(1)

        rounding = _NEAR_THRESHOLD * scored.score.detach().abs().nan_to_num(0, 0, 0) / self._defence.spread
        near = excess.abs() <= _NEAR_SPREAD + rounding
        if near.any():
            verdicts = judge(self._guard, pixels.detach()[near], self._rate)
            stopped = verdicts.flagged if self._defence.dispute_threshold is None else ~passes(verdicts)
            is_rejected[near] = torch.from_numpy(stopped).to(near.device)

        return is_rejected


class _Surrogate(torch.autograd.Function):
    """The exact logits, with the surrogate's gradient for the images and none for the model's weights."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, pixels: Tensor, logits: Logits) -> Tensor:
        ctx.save_for_backward(pixels, logits.surrogate)
        return logits.values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        pixels, surrogate = ctx.saved_tensors

        # The caller may come again. If not, torch drops the saved tensors, and the graph goes with them.
        (gradient,) = torch.autograd.grad(surrogate, pixels, upstream, retain_graph=True)

        return gradient.nan_to_num(0, 0, 0), None, None


def _checked_labels(labels: Any, n_classes: int) -> Tensor:
    wanted = f"give one class from 0 to {n_classes - 1}, or one for each image"

    try:
        classes = torch.as_tensor(labels)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DepthguardError(f"cannot read a {type(labels).__name__} as labels: {wanted}") from error

    if classes.is_floating_point() or classes.dtype == torch.bool or classes.ndim > 1:
        raise DepthguardError(f"the labels are {classes.dtype} of shape {tuple(classes.shape)}: {wanted}")

    classes = classes.to(torch.long, copy=True)
    if ((classes < 0) | (classes >= n_classes)).any():
        raise DepthguardError(f"the labels range from {classes.min()} to {classes.max()}: {wanted}")

    return classes
