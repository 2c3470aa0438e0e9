from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from depthguard.detectors.fusion.groups.tones import Tones, slopes
from depthguard.models.resizing import as_pixels


def test_the_slope_is_that_of_each_channels_curve():
    """Grey detail, whose channels are then scaled by 0.5, 1 and 1.5 about the middle."""
    detail = 0.02 * torch.randn(1, 1, 200, 200, generator=torch.Generator().manual_seed(0))
    gains = torch.tensor([0.5, 1, 1.5])

    slope, weight = slopes(0.5 + gains[:, None, None] * detail)

    best_known = slope[0].gather(1, weight[0].argmax(1, keepdim=True))[:, 0]
    assert best_known == pytest.approx(gains, abs=0.01)


def test_jagged_curves_stand_out_and_an_editors_do_not(sample_photos):
    x = as_pixels(Image.open(sample_photos[1]).resize((128, 128)))
    knots = np.linspace(0, 1, 17)
    bumps = np.random.default_rng(0).choice([-1, 1], (3, 17)) * 12 / 255

    jagged = torch.tensor(np.stack([np.interp(x[c], knots, knots + bumps[c]) for c in range(3)])).float()
    warmed = x ** torch.tensor([0.8, 1, 1.2])[:, None, None]

    plain, edited, attacked = torch.stack(Tones()(SimpleNamespace(x=torch.stack([x, warmed, jagged]))), 1)
    assert (attacked - plain).min() > 3 * (edited - plain).abs().max()
