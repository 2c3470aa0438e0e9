import pytest
import torch
from torch import nn

import depthguard as dg


@pytest.fixture
def small():
    """Makes an untrained classifier that takes images of any size."""

    def build(n_classes=10, channels=3, **options):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            layers = nn.Conv2d(channels, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, n_classes)
        return dg.Classifier(nn.Sequential(*layers), **options)

    return build
