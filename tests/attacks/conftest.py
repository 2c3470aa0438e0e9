"""A linear model, whose nearest boundary is known in closed form, and other shared fixtures."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import depthguard as dg


@dataclass
class Linear:
    classifier: dg.Classifier
    weight: torch.Tensor
    x: torch.Tensor
    y: torch.Tensor

    def attack(self, spec, *, rounded=False, **options):
        """The perturbations, as floats, and which of them succeed."""
        result = dg.attack(self.classifier, (self.x, self.y), spec, rounded=rounded, **options)
        images = result.x.transpose(0, 3, 1, 2).astype(np.float32) / 255 if rounded else result.x
        return torch.from_numpy(images) - self.x, torch.from_numpy(result.success)

    def distances(self, norm, confidence=0.0):
        """To each class's boundary with the true class: the gap in logits over the dual norm of its slope."""
        logits = self.classifier(self.x)
        gaps = logits.gather(1, self.y[:, None]) - logits + confidence
        slopes = self.weight[self.y, None] - self.weight
        dual = {1: np.inf, 2: 2, np.inf: 1}[norm]
        return (gaps / slopes.norm(dual, dim=2)).scatter(1, self.y[:, None], np.inf)


def _linear(classes):
    """The images are greyish and not square. No nearest boundary lies outside [0, 1]."""
    rng = torch.Generator().manual_seed(0)
    weight = torch.randn(classes, 3 * 6 * 8, generator=rng)
    with torch.random.fork_rng():
        model = nn.Sequential(nn.Flatten(), nn.Linear(weight.shape[1], classes))
    model[1].load_state_dict({"weight": weight, "bias": -weight.sum(1) / 2})
    x = torch.randint(96, 160, (24, 3, 6, 8), generator=rng) / 255
    classifier = dg.Classifier(model)
    return Linear(classifier, weight, x, classifier(x).argmax(1))


@pytest.fixture
def linear():
    return _linear(4)


@pytest.fixture
def binary():
    """With one boundary, a local search cannot settle on the wrong one."""
    return _linear(2)


@pytest.fixture
def interpreted_foolbox(monkeypatch):
    """Brendel-Bethge's own solver, run as plain Python: compiling it takes most of a minute."""
    module = pytest.importorskip("foolbox.attacks.brendel_bethge")

    def plain(compiled):
        return type("Plain", (), {name: m.py_func for name, m in compiled.class_type.jit_methods.items()})

    monkeypatch.setattr(module, "BFGSB", plain(module.BFGSB))
    for attack, solver in (
        (module.L2BrendelBethgeAttack, plain(module.L2Optimizer)),
        (module.LinfinityBrendelBethgeAttack, plain(module.LinfOptimizer)),
    ):
        monkeypatch.setattr(attack, "instantiate_optimizer", lambda self, solver=solver: solver())
    return module


@pytest.fixture(scope="session")
def few_digits(lenet, digits):
    """64 digits that the model has right, as floats."""
    x, y = torch.from_numpy(digits[0][:100]).permute(0, 3, 1, 2) / 255, torch.from_numpy(digits[1][:100])
    right = lenet(x).argmax(1) == y
    return x[right][:64].contiguous(), y[right][:64]
