import argparse
import collections
import datetime
import functools
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import depthguard as dg
from depthguard.models import layers
from depthguard.models.fingerprint import fingerprint
from depthguard.models.zoo import CifarResNet

CODE = """
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(4, 2))

def needs(width):
    pass

def text():
    return "model"
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "my_net.py").write_text(CODE)
    (tmp_path / "code").mkdir()
    (tmp_path / "code/my_parts.py").write_text(CODE)
    (tmp_path / "code/entry.py").write_text("from my_parts import build\n")
    monkeypatch.chdir(tmp_path)
    yield
    for name in ("my_net", "my_parts"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("source", ["my_net.py:build", "my_net:build", "code/entry.py:build"])
def test_factories(project, source):
    path, state = list(sys.path), torch.get_rng_state()
    assert dg.load_classifier(source)(torch.rand(3, 1, 2, 2, generator=torch.Generator())).shape == (3, 2)
    assert sys.path == path and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("my_net.py", "file.py:factory"),
        ("gone.py:build", "does not exist"),
        ("gone:build", "No module named"),
        ("my_net.py:other", "defines no 'other'"),
        ("my_net.py:needs", "no arguments"),
        ("my_net.py:text", "returned a str"),
        ("zoo:alexnet", "choose from lenet5"),
        ("zoo:lenet5", "--weights"),
        ("timm:./gone", "no model folder"),
        ("hf:", "no model folder"),
    ],
)
def test_bad_sources(project, source, cause):
    with pytest.raises(dg.DepthguardError, match=cause):
        dg.load_classifier(source)


def test_a_folder_that_is_named_like_a_host_and_a_port_is_no_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "2024-05-01T10:30").mkdir()
    (tmp_path / "2024-05-01T10:30/net.py").write_text("from torch.nn import Flatten")

    assert isinstance(dg.load_classifier("2024-05-01T10:30/net.py:Flatten").model, torch.nn.Flatten)


def test_a_missing_extra_and_an_unknown_device_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(dg.DepthguardError, match="'hub' extra"):
        dg.load_classifier("timm:resnet18")
    with pytest.raises(dg.DepthguardError, match="cannot use device 'gpu'"):
        dg.load_classifier("zoo:lenet5", device="gpu")


@pytest.fixture(scope="module")
def state():
    return CifarResNet(3).state_dict()


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def load(path):
    return dg.load_classifier("zoo:resnet20", path, mean=0, std=1)


@pytest.mark.parametrize(
    "saved",
    [
        lambda state: prefixed("module.", state),
        lambda state: prefixed("_orig_mod.module.", state),
        lambda state: {"epoch": 3, "state_dict": prefixed("module.", state)},
        lambda state: {"model": {"state_dict": state}, "args": argparse.Namespace(lr=0.1)},
        lambda state: {"state_dict": prefixed("model.", state) | {"loss.weight": torch.ones(10)}},
        lambda state: {key.replace("layer1.", "layer1._orig_mod."): value for key, value in state.items()},
        lambda state: {key: value for key, value in state.items() if "num_batches" not in key},
    ],
)
def test_checkpoints_as_training_loops_save_them(saved, state, tmp_path):
    torch.save(saved(state), tmp_path / "last.ckpt")
    save_file(state, tmp_path / "plain.safetensors")
    loaded = load(tmp_path / "last.ckpt").model
    assert torch.equal(loaded.layer1[0].conv1.weight, state["layer1.0.conv1.weight"])
    assert fingerprint(loaded) == fingerprint(load(tmp_path / "plain.safetensors").model)


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (lambda state: CifarResNet(5).state_dict(), "unexpected, such as layer1.3"),
        (lambda state: CifarResNet(2).state_dict(), "missing, such as layer1.2"),
        (lambda state: state | {"conv1.weight": torch.ones(1)}, "1 of another shape"),
        (lambda state: prefixed("student.", state) | prefixed("ema.", state), "several copies"),
        (lambda state: CifarResNet(3), "holds no state dict"),
        (lambda state: [1, 2], "holds no state dict"),
    ],
)
def test_checkpoints_that_do_not_fit(saved, cause, state, tmp_path):
    torch.save(saved(state), tmp_path / "last.pt")
    with pytest.raises(dg.DepthguardError, match=cause):
        load(tmp_path / "last.pt")


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"state_dict": Toucher()}, tmp_path / "last.pt")
    with pytest.raises(dg.DepthguardError, match="plain weights"):
        load(tmp_path / "last.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("numpy_package", [b"numpy._core", b"numpy.core"])
def test_what_training_loops_save_beside_the_weights_is_skipped(zipped, numpy_package, state, tmp_path):
    saved = {
        "state_dict": state,
        "args": argparse.Namespace(lr=np.float32(0.1), out=Path("runs"), start=datetime.datetime(2020, 1, 1)),
        "scores": [np.float64(0.9), np.int64(3), np.bool_(True), np.ones((2, 2))],
    }
    path = tmp_path / "last.pt"
    torch.save(saved, path, _use_new_zipfile_serialization=zipped)
    if not zipped:
        path.write_bytes(path.read_bytes().replace(b"numpy._core", numpy_package))

    allowed = set(torch.serialization.get_safe_globals())
    assert torch.equal(load(path).model.conv1.weight, state["conv1.weight"])
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_code_inside_a_numpy_array_does_not_run_either(state, tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"state_dict": state, "extra": np.array([Toucher()], object)}, tmp_path / "last.pt")
    with pytest.raises(dg.DepthguardError, match="loading it would run"):
        load(tmp_path / "last.pt")
    assert not (tmp_path / "ran").exists()


def test_a_zoo_resnet_without_normalisation_warns_once(state, tmp_path):
    save_file(state, tmp_path / "net.safetensors")
    with pytest.warns(dg.DepthguardWarning, match="--mean and --std"):
        classifier = dg.load_classifier("zoo:resnet20", tmp_path / "net.safetensors")
    dg.Guard(classifier, "softmax").fit(torch.rand(40, 3, 32, 32)).save(tmp_path / "guard")
    with warnings.catch_warnings(action="error"):
        assert dg.Guard.load(tmp_path / "guard").classifier.preprocessing.mean is None


def test_the_last_layers_of_a_resnet_are_the_papers(state):
    found = dg.Classifier(CifarResNet(3)).profile((3, 32, 32)).layers
    inner = [f"layer3.{block}.{name}" for block in (1, 2) for name in ("conv1", "bn1", "conv2", "bn2")]
    assert [layer.name for layer in layers.last_layers(found)] == [*inner, "layer3", "pool", "linear"]
    assert layers.last_hidden(found).name == "pool"
    assert {layer.shape[0] for layer in layers.blocks(found)} == {16, 32, 64}


def test_any_object_beside_the_only_state_dict_is_skipped(state, tmp_path):
    beside = {
        "optimizer": functools.partial(torch.optim.Adam, lr=0.1),
        "counts": collections.defaultdict(list, a=[1]),
    }
    beside["losses"] = collections.deque([0.5])
    torch.save({"model_state": state, "best": {"loss": torch.tensor(1.0)}, **beside}, tmp_path / "last.ckpt")

    model = dg.load_classifier("zoo:resnet20", tmp_path / "last.ckpt", mean=0, std=1).model
    assert all(torch.equal(value, state[key]) for key, value in model.state_dict().items())

    torch.save({"teacher": state, "student": state}, tmp_path / "last.ckpt")
    with pytest.raises(dg.DepthguardError, match="several state dicts"):
        dg.load_classifier("zoo:resnet20", tmp_path / "last.ckpt")


def test_a_keras_file_is_told_the_way_on(tmp_path):
    (tmp_path / "model.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(500))

    with pytest.raises(dg.DepthguardError, match="convert it to ONNX"):
        dg.load_classifier(tmp_path / "model.h5")


def test_class_names_may_come_by_their_numbers():
    assert dg.Classifier(lambda x: x, classes={1: "dog", 0: "cat"}).classes == ("cat", "dog")
