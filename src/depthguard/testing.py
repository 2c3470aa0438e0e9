"""The promises that every detector keeps, as one check that anyone can run."""

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from depthguard.api.guard import Guard, Verdicts, fitted
from depthguard.errors import DepthguardError
from depthguard.models.classifier import Classifier
from depthguard.models.fingerprint import fingerprint
from depthguard.models.gradients import input_gradient
from depthguard.numerics.noise import generator
from depthguard.numerics.norms import to_8_bit

_TOLERANCE = 0.01  # of the clean scores' standard deviation; rounding can move a point across a cut
_BROKEN_SCORE = 1e30  # a guard turns NaN and infinity into a score above this


def check_detector(spec: str) -> None:
    """Fit a detector on a small built-in problem, and check the promises that every detector keeps.

    Scores are finite, and the same in any batch, in any order, after a second fit and after a save. Bad
    input is refused. A differentiable detector passes back a gradient. The model and the global random
    state are left as they were. It takes seconds, and needs no data.

    Args:
        spec: A built-in or registered detector, with any options, as in ``"hamper:halfspaces=300"``.

    Raises:
        AssertionError: Names the first promise that the detector breaks.

    Example:
        >>> def test_energy():
        ...     dg.check_detector("energy:temperature=2")
    """
    model, x, y = _small_problem()
    weights = fingerprint(model)
    random_state = torch.get_rng_state()

    holdout = (x[:200], y[:200])
    fresh = x[200:]
    guard = Guard(Classifier(model, [0.5], [0.25]), spec, fpr=0.1).fit(holdout)

    contract = _Contract(guard, fresh, guard.check(fresh))
    contract.check_verdicts()
    contract.check_batches()
    contract.check_second_fit(holdout)
    contract.check_file()
    contract.check_odd_input()
    contract.check_gradient()
    contract.check_model(weights)
    contract.require(torch.equal(torch.get_rng_state(), random_state), "the global random state is kept")


@dataclass(frozen=True)
class _Contract:
    """The promises, each checked against a guard's first verdicts on some clean images."""

    guard: Guard
    images: Tensor
    verdicts: Verdicts

    def require(self, kept: object, promise: str) -> None:
        if not kept:
            raise AssertionError(f"{self.guard.detector} breaks the contract: {promise}")

    def require_same(self, scores: np.ndarray, promise: str, *, first: int | None = None) -> None:
        """``scores`` are those of the first images, or of all of them, up to rounding."""
        expected = self.verdicts.score
        close = np.allclose(scores, expected[:first], rtol=1e-3, atol=_TOLERANCE * expected.std())
        self.require(close, promise)

    def check_verdicts(self) -> None:
        scores = self.verdicts.score
        self.require(np.abs(scores).max() < _BROKEN_SCORE and scores.std() > 0, "scores are finite and vary")
        self.require(self.verdicts.flagged.mean() < 0.3, "false alarms stay near the chosen rate")

        labels = self.guard.classifier(self.images).argmax(1).numpy()
        self.require(np.array_equal(self.verdicts.label, labels), "the label is the model's")

    def check_batches(self) -> None:
        again = self.guard.check(self.images).score
        self.require(np.array_equal(again, self.verdicts.score), "a second call gives the same scores")

        backwards = self.guard.check(self.images.flip(0)).score
        self.require_same(backwards[::-1], "order does not matter")

        alone = [self.guard.check(image[None]).score for image in self.images[:8]]
        self.require_same(np.concatenate(alone), "an image scores the same alone", first=8)

        explained = self.guard.check(self.images, explain=True).score
        self.require_same(explained, "explaining does not change the score")

        with torch.inference_mode():
            self.require_same(self.guard.check(self.images.clone()).score, "it works under inference_mode")

    def check_second_fit(self, holdout: tuple[Tensor, Tensor]) -> None:
        second = Guard(self.guard.classifier, self.guard.detector, self.guard.fpr).fit(holdout)
        self.require_same(second.check(self.images).score, "a fit is repeatable")

    def check_file(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "guard.safetensors")
            self.guard.save(path)
            loaded = Guard.load(path, self.guard.classifier)

        scores = loaded.check(self.images).score
        self.require(np.array_equal(scores, self.verdicts.score), "it survives a save")

    def check_odd_input(self) -> None:
        x = self.images

        black_and_white = torch.stack([torch.zeros_like(x[0]), torch.ones_like(x[0])])
        scores = self.guard.check(black_and_white).score
        self.require(np.abs(scores).max() < _BROKEN_SCORE, "flat images get a finite score")

        for bad in (x * torch.nan, x * 255, x[:, :2], x[:, :, 1:], x[:0]):
            self.require(_refuses(self.guard, bad), "bad input is refused")

    def check_gradient(self) -> None:
        detector = fitted(self.guard).detector
        if not detector.differentiable:
            return

        classifier = self.guard.classifier
        with classifier.in_use():
            leaf = self.images[:16].clone().requires_grad_()
            surrogate = detector.score(classifier, leaf).score
            self.require(surrogate.requires_grad, "the score has a gradient, unless differentiable = False")
            gradient = input_gradient(surrogate, leaf)

        self.require_same(surrogate.detach().numpy(), "the surrogate's value is the real score", first=16)
        usable = gradient.isfinite().all() and gradient.any()
        self.require(usable, "the surrogate has a finite, non-zero gradient")

    def check_model(self, weights: str) -> None:
        model = self.guard.classifier.model

        as_found = all(module.training and not module._forward_hooks for module in model.modules())
        self.require(as_found, "the model's mode and hooks are kept")

        untouched = all(weight.grad is None and weight.requires_grad for weight in model.parameters())
        self.require(untouched, "its gradients are kept")
        self.require(fingerprint(model) == weights, "its weights and statistics are kept")


def _refuses(guard: Guard, images: Tensor) -> bool:
    try:
        guard.check(images)
    except DepthguardError:
        return True

    return False


@cache
def _small_problem() -> tuple[nn.Module, Tensor, Tensor]:
    """A network that is left in training mode, and 300 labelled images that it was not trained on."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(0)
        x, y = _patterns(600)
        model = _trained_network(x[300:], y[300:])

    return model, x[:300], y[:300]


def _patterns(count: int) -> tuple[Tensor, Tensor]:
    """Three classes of smooth 12×12 images."""
    rng = generator("contract")
    y = torch.arange(count) % 3

    class_means = 0.08 * torch.randn(3, 3, 4, 4, generator=rng)
    variation = 0.1 * torch.randn(count, 3, 4, 4, generator=rng)
    grain = 0.01 * torch.randn(count, 3, 12, 12, generator=rng)
    smooth = F.interpolate(class_means[y] + variation, 12, mode="bilinear")

    return to_8_bit(0.5 + smooth + grain), y


def _trained_network(x: Tensor, y: Tensor) -> nn.Module:
    """It has what trips detectors up: batch norm, in-place ReLUs and dropout."""
    model = nn.Sequential(
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
        nn.Sequential(nn.Conv2d(8, 8, 3, 2), nn.ReLU(inplace=True)),
        nn.Sequential(nn.Flatten(), nn.Linear(128, 16), nn.ReLU(), nn.Dropout(0.2)),
        nn.Linear(16, 3),
    )

    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(30):
        F.cross_entropy(model((x - 0.5) / 0.25), y).backward()
        optimiser.step()
        optimiser.zero_grad()

    return model
