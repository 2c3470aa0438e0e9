"""A linear model and a linear detector, whose smallest evasions are known exactly."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

import depthguard as dg
from depthguard.api.guard import fitted, guard_of
from depthguard.data.imageset import ImageSet
from depthguard.detectors.base import Detector, Scored
from depthguard.numerics.norms import to_8_bit

SIDE = 16


@dataclass
class Ruler(Detector):
    """Scores ``weight`` · x. ``slope`` scales the gradient that it admits to: 1 is the truth."""

    weight: torch.Tensor
    slope: float = 1.0
    differentiable: bool = True

    def score(self, classifier, x):
        value = x.flatten(1) @ self.weight
        return Scored(classifier(x), value.detach() + self.slope * (value - value.detach()))


@dataclass
class Flatland:
    classifier: dg.Classifier
    lead: torch.Tensor  # class 0's lead is lead · (x − 0.5)
    weight: torch.Tensor  # rises along the shortest way to class 1, so a plain attack is flagged
    clean: torch.Tensor
    x: torch.Tensor  # of class 0
    y: torch.Tensor

    @property
    def images(self):
        return ImageSet.of(self.x, self.y)

    def guard(self, **faults):
        guard = dg.Guard(self.classifier, "softmax").fit(self.clean)
        scores = (self.clean.flatten(1) @ self.weight).sort().values
        record = replace(fitted(guard).record, calibration=scores)
        guard = guard_of(replace(fitted(guard), record=record, detector=Ruler(self.weight, **faults)))
        return guard


@pytest.fixture(autouse=True)
def few_queries(monkeypatch):
    monkeypatch.setattr("depthguard.evaluation.evasion.checks._QUERIES", 150)


@pytest.fixture(scope="session")
def flatland():
    rng = torch.Generator().manual_seed(0)
    lead, other = torch.randn(2, SIDE**2, generator=rng)
    model = nn.Sequential(nn.Flatten(), nn.Linear(SIDE**2, 2))
    model[1].weight.data = torch.stack([lead, -lead]) / 2
    model[1].bias.data = -model[1].weight.data.sum(1) / 2
    x = 0.5 + 0.03 * torch.randn(240, SIDE**2, generator=rng) + 0.015 * lead
    x = to_8_bit(x).view(-1, 1, SIDE, SIDE)
    return Flatland(
        dg.Classifier(model), lead, other - lead, x[40:], x[:40], torch.zeros(40, dtype=torch.long)
    )
