"""A saved guard finds its own model, and refuses any other."""

import copy
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import depthguard as dg
from depthguard.guard.file.stored import GUARD_FILE
from depthguard.models.backend import Source
from depthguard.models.fingerprint import fingerprint
from depthguard.models.locations import moved
from depthguard.models.patterns import pattern_images

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*quantiz:UserWarning")


class Opaque(nn.Module):
    """As a wrapper round another runtime: it has no state."""

    def __init__(self, call):
        super().__init__()
        self.call = call.forward if isinstance(call, nn.Module) else call

    def forward(self, x):
        return self.call(x)


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))


def quantised(model):
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear})


@pytest.fixture
def save(digits, tmp_path):
    def save(model, name="guard"):
        classifier = model if isinstance(model, dg.Classifier) else dg.Classifier(model)
        dg.Guard(classifier, "softmax").fit(digits[0][:60]).save(tmp_path / name)
        return tmp_path / name

    return save


def weights_of(path):
    return GUARD_FILE.read(path)[1]["guard"]["model"]["source"]["weights"]


@pytest.mark.parametrize(("wrap", "cause"), [(Opaque, "other outputs"), (quantised, "other weights")])
def test_a_model_whose_weights_are_out_of_sight_is_told_from_another(wrap, cause, save):
    model = linear()
    path = save(wrap(model))

    dg.Guard.load(path, dg.Classifier(wrap(copy.deepcopy(model))))
    with pytest.raises(dg.DepthguardError, match=cause):
        dg.Guard.load(path, dg.Classifier(wrap(linear())))


def test_other_code_around_the_same_weights_is_refused(save):
    model = linear()

    with pytest.raises(dg.DepthguardError, match="other outputs"):
        dg.Guard.load(save(model), dg.Classifier(nn.Sequential(model, nn.ReLU())))


def test_a_runtime_that_rounds_differently_is_accepted(save, lenet, digits):
    half = copy.deepcopy(lenet.model).half()
    guard = dg.Guard.load(save(Opaque(lenet.model)), dg.Classifier(Opaque(lambda x: half(x.half()))))

    assert (guard.check(digits[0][60:90]).label == digits[1][60:90]).mean() > 0.8


def test_a_random_model_is_named_and_its_guard_still_opens(save):
    model = linear()
    random = Opaque(lambda x: model(nn.functional.dropout(x)))

    with pytest.warns(dg.DepthguardWarning, match="other outputs each time"):
        path = save(random)
    dg.Guard.load(path, dg.Classifier(random))


def test_the_fingerprint_of_version_1_still_matches_a_quantised_model(save):
    model = quantised(linear())
    path = save(model)

    only_scale = nn.Module()
    only_scale.register_buffer("scale", model.state_dict()["1.scale"])
    _, config, tensors = GUARD_FILE.read(path)
    config["guard"]["model"].update(fingerprint=fingerprint(only_scale), probes=None)
    GUARD_FILE.write(path, config, tensors)

    assert dg.Guard.load(path, dg.Classifier(model)).classifier.model is model


def test_the_probes_are_distinct_8_bit_images_of_any_shape():
    levels = pattern_images((5, 7, 40)) * 255

    assert levels.shape == (4, 5, 7, 40) and torch.allclose(levels, levels.round(), atol=1e-4)
    assert len(levels.unique(dim=0)) == 4


@pytest.mark.parametrize(
    ("guard", "weights"),
    [("guard", "net.pt"), ("guard", "a/b/net.pt"), ("guards/new/guard", "models/net.pt")],
)
def test_a_guard_moves_with_its_weights(guard, weights, save, lenet_weights, digits, cli, tmp_path):
    for name in (guard, weights):
        (tmp_path / "old" / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(lenet_weights, tmp_path / "old" / weights)
    path = save(dg.load_classifier("zoo:lenet5", tmp_path / "old" / weights), f"old/{guard}")
    before = dg.Guard.load(path).describe()

    new = (tmp_path / "old").rename(tmp_path / "new")
    assert dg.Guard.load(new / guard).describe() == before

    np.save(tmp_path / "fresh.npy", digits[0][100:300])
    assert cli("calibrate", new / guard, "--data", tmp_path / "fresh.npy")[0] == 0
    assert weights_of(new / guard) == str(new / weights)


def test_weights_that_were_replaced_are_refused_and_a_copy_must_be_named(save, lenet_weights, tmp_path):
    (tmp_path / "work").mkdir()
    weights = shutil.copy(lenet_weights, tmp_path / "work/net.pt")
    original = save(dg.load_classifier("zoo:lenet5", weights), "work/guard")
    release = shutil.copytree(tmp_path / "work", tmp_path / "release")

    torch.save({key: value + 0.01 for key, value in torch.load(weights).items()}, weights)

    for guard in (original, release / "guard"):
        with pytest.raises(dg.DepthguardError, match=r"other weights.*--weights"):
            dg.Guard.load(guard)
    dg.Guard.load(release / "guard", dg.load_classifier("zoo:lenet5", release / "net.pt"))


def test_weights_that_are_named_again_are_written_back(save, lenet_weights, digits, cli, tmp_path):
    weights = shutil.copy(lenet_weights, tmp_path / "net.pt")
    path = save(dg.load_classifier("zoo:lenet5", weights))
    renamed = weights.rename(tmp_path / "renamed.pt")

    np.save(tmp_path / "fresh.npy", digits[0][100:300])
    calibrate = ("calibrate", path, "--data", tmp_path / "fresh.npy")
    assert f"{weights} does not exist: name it with --weights" in cli(*calibrate)[2]
    assert cli(*calibrate, "--weights", renamed)[0] == 0
    assert weights_of(path) == str(renamed)


def test_a_model_folder_is_found_whichever_system_named_it(tmp_path):
    (tmp_path / "vit").mkdir()
    (tmp_path / "vit/config.json").touch()

    for remembered in ("hf:/gone/vit", r"hf:C:\gone\vit"):
        assert moved(Source(remembered), tmp_path / "guard") == Source(f"hf:{tmp_path / 'vit'}")
    assert moved(Source("hf:org/vit"), tmp_path / "guard") == Source("hf:org/vit")


def test_the_depth_is_remembered_and_may_be_overridden(save, lenet):
    path = save(dg.Classifier(lenet.model, bits=12))

    assert dg.Guard.load(path, dg.Classifier(lenet.model)).classifier.preprocessing.bits == 12
    assert dg.Guard.load(path, dg.Classifier(lenet.model, bits=10)).classifier.preprocessing.bits == 10
