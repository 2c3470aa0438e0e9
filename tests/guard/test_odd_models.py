"""Models and checkpoints that could give a wrong verdict in silence."""

import numba
import numpy as np
import pytest
import torch
from torch import nn

import depthguard as dg
from depthguard.guard.file.stored import GUARD_FILE
from depthguard.numerics.compiling import compiled

pytestmark = pytest.mark.filterwarnings("ignore::depthguard.DepthguardWarning")


class Then(nn.Module):
    def __init__(self, model, last):
        super().__init__()
        self.model = model
        self.last = last

    def forward(self, x):
        return self.last(self.model(x), x)


@pytest.mark.parametrize("detector", ["softmax", "hamper:halfspaces=100"])
def test_no_verdict_depends_on_the_rest_of_the_batch(detector, digits):
    layers = [
        nn.Conv2d(1, 4, 5, 3),
        nn.BatchNorm2d(4, track_running_stats=False),
        nn.Flatten(),
        nn.Linear(256, 3),
    ]
    model = nn.Sequential(*layers).eval()
    guard = dg.Guard(dg.Classifier(model), detector).fit(digits[0][:150])

    x = digits[0][200:204]
    beside_others = guard.check(np.concatenate([x, np.full_like(x, 255)]))
    alone = torch.cat([model(torch.from_numpy(image).permute(2, 0, 1)[None] / 255) for image in x])

    assert np.allclose(beside_others.logits[:4], alone.detach(), atol=1e-4)
    assert np.allclose(beside_others.score[:4], guard.check(x).score, atol=1e-4)


def test_a_model_that_needs_other_images_is_refused(digits):
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 3), nn.BatchNorm1d(3, track_running_stats=False))

    with pytest.raises(dg.DepthguardError, match="depends on its batch"):
        dg.Guard(dg.Classifier(model), "softmax").fit(digits[0][:100])


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_a_logit_that_is_not_finite_never_passes_unless_its_class_is_masked(value, lenet, digits):
    def last(logits, x):
        logits[:, 9] = -torch.inf
        logits[x[:, 0, 0, 0] == 1, int(digits[1][100] + 1) % 9] = value
        return logits

    guard = dg.Guard(dg.Classifier(Then(lenet.model, last)), "softmax").fit(digits[0][:100])
    x = digits[0][[100, 100]]
    x[1, 0, 0] = 255

    assert (guard.check(x).score == np.finfo(np.float32).max).tolist() == [False, True]
    assert guard.check(x).flagged[1]


@pytest.mark.parametrize("key", ["state_dict_ema", "ema", "model_ema"])
def test_raw_or_averaged_weights_must_be_named(key, lenet, digits, tmp_path):
    averaged = lenet.model.state_dict()
    raw = {name: value.flip(0) for name, value in averaged.items()}
    torch.save({"state_dict": raw, key: averaged, "ema_decay": 0.99}, tmp_path / "last.pt")

    with pytest.raises(dg.DepthguardError, match=f"last.pt:{key}"):
        dg.load_classifier("zoo:lenet5", tmp_path / "last.pt")

    x = torch.rand(2, 1, 28, 28)
    for entry, is_averaged in ((key, True), ("state_dict", False)):
        classifier = dg.load_classifier("zoo:lenet5", f"{tmp_path}/last.pt:{entry}")
        dg.Guard(classifier, "softmax").fit(digits[0][:60]).save(tmp_path / "guard")
        assert torch.allclose(dg.Guard.load(tmp_path / "guard").classifier(x), lenet(x)) == is_averaged

    # As an earlier release stored it.
    _, config, tensors = GUARD_FILE.read(tmp_path / "guard")
    config["guard"]["model"]["source"]["weights"] = str(tmp_path / "last.pt")
    GUARD_FILE.write(tmp_path / "guard", config, tensors)
    assert torch.equal(dg.Guard.load(tmp_path / "guard").classifier(x), classifier(x))


def test_a_kernel_runs_where_numba_has_no_folder_for_its_cache():
    namespace = {}
    exec("def double(x): return 2 * x", namespace)
    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(cache=True)(namespace["double"])

    assert compiled()(namespace["double"])(4) == 8
