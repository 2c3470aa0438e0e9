import pytest
from torch import nn

import depthguard as dg


@pytest.mark.parametrize(("hidden", "batch_size"), [(8, 16), (2**15, 32), (2**17, 32)])
def test_many_weights_earn_a_larger_batch_up_to_a_limit(hidden, batch_size):
    """The widest activation has 2¹⁶ values, or 2¹⁷ in the last case. Each hidden unit has 64 weights."""
    model = nn.Sequential(
        nn.Conv2d(3, 60, 1),
        nn.Conv2d(60, 64, 1),
        nn.Conv2d(64, 60, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(60, hidden),
        nn.Linear(hidden, 3),
    )

    assert dg.Classifier(model).profile((3, 32, 32)).batch_size == batch_size
