import contextlib
import copy
import hashlib
import json
import math
import os
import stat
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch
from safetensors import safe_open
from torch import nn

import depthguard as dg
from depthguard.guard.file.stored import GUARD_FILE


def metadata(path):
    with safe_open(path, "np") as file:
        return file.metadata()


def test_the_file_is_plain_safetensors_with_the_documented_checksum(digit_guard_file):
    header, tensors = metadata(digit_guard_file), safetensors.numpy.load_file(digit_guard_file)
    digest = hashlib.sha256(header["config"].encode())
    for name, value in sorted(tensors.items()):
        digest.update(json.dumps([name, value.dtype.name, value.shape]).encode() + value.tobytes())
    assert (header["format"], header["format_version"]) == ("depthguard", "4")
    assert header["checksum"] == digest.hexdigest()
    assert json.loads(header["config"])["guard"]["calibration"] in tensors
    assert os.name != "posix" or stat.S_IMODE(digit_guard_file.stat().st_mode) == 0o600


def test_a_loaded_guard_is_the_same_guard(digit_guard, digit_guard_file, lenet, digits):
    x = digits[0][600:650]
    for classifier in (lenet, dg.Classifier(nn.DataParallel(lenet.model).cpu()), None):
        loaded = dg.Guard.load(digit_guard_file, classifier)
        assert loaded.describe() == digit_guard.describe()
        assert np.array_equal(loaded.check(x).score, digit_guard.check(x).score)
        assert np.array_equal(loaded.check(x).p_value, digit_guard.check(x).p_value)


def test_a_guard_describes_the_checksum_of_its_file(digit_guard, digit_guard_file):
    loaded = dg.Guard.load(digit_guard_file)
    checksum = metadata(digit_guard_file)["checksum"]
    assert digit_guard.describe()["checksum"] == loaded.describe()["checksum"] == checksum

    loaded.fpr = 0.1
    assert loaded.describe()["checksum"] != checksum


def test_other_weights_are_refused(digit_guard_file, lenet):
    model = copy.deepcopy(lenet.model)
    model.linear.bias[3] += 0.02
    with pytest.raises(dg.DepthguardError, match="other weights"):
        dg.Guard.load(digit_guard_file, dg.Classifier(model))


def test_the_normalisation_is_remembered_and_another_is_refused(lenet, digits, tmp_path):
    guard = dg.Guard(dg.Classifier(lenet.model, 0.1, 0.9), "softmax").fit(digits[0][:60])
    guard.save(tmp_path / "guard")
    bare = dg.Classifier(lenet.model)
    loaded = dg.Guard.load(tmp_path / "guard", bare)
    assert np.array_equal(loaded.check(digits[0][:9]).score, guard.check(digits[0][:9]).score)
    assert bare.preprocessing.mean is None
    with pytest.raises(dg.DepthguardError, match="normalisation std"):
        dg.Guard.load(tmp_path / "guard", dg.Classifier(lenet.model, 0.1, 0.3))
    with pytest.raises(dg.DepthguardError, match="pass the classifier"):
        dg.Guard.load(tmp_path / "guard")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:5], "truncated"),
        (lambda data: data[:200], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\n", "altered"),
        (lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "altered"),
        (lambda data: data.replace(b": 0.05,", b": 0.95,"), "altered"),
        (lambda data: data.replace(b'"format_version":"4"', b'"format_version":"5"'), "newer.*upgrade"),
        (lambda data: data.replace(b'"format_version":"4"', b'"format_version":"2"'), "altered"),
        (lambda data: data.replace(b'"format_version":"4"', b'"format_version":"1"'), "altered"),
        (lambda data: b"input,label,score\n", "not a guard file"),
        (lambda data: safetensors.numpy.save({"weight": np.ones(3)}), "not a guard file"),
    ],
)
def test_a_damaged_file_says_what_is_wrong(digit_guard_file, lenet, tmp_path, spoil, cause):
    (tmp_path / "guard").write_bytes(spoil(digit_guard_file.read_bytes()))
    with pytest.raises(dg.DepthguardError, match=f"guard [a-z ]*{cause}"):
        dg.Guard.load(tmp_path / "guard", lenet)


def test_no_changed_bit_goes_unnoticed(tmp_path):
    path = tmp_path / "guard"
    GUARD_FILE.write(path, {"fpr": 0.05}, {"a": torch.ones(2), "b": torch.arange(2).view(1, 2)})
    data = path.read_bytes()
    for index in range(len(data)):
        for bit in (1, 8, 32, 128):
            path.write_bytes(data[:index] + bytes([data[index] ^ bit]) + data[index + 1 :])
            with contextlib.suppress(dg.DepthguardError):
                version, _, _ = GUARD_FILE.read(path)
                assert version == 2  # whose migration refuses the config, as tested above


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda config: config["guard"].update(spec="future"), "unknown detector 'future': upgrade"),
        (lambda config: config["detector"].update(future=1), "cannot read: upgrade"),
    ],
)
def test_a_file_from_a_later_release_asks_for_an_upgrade(digit_guard_file, lenet, tmp_path, edit, cause):
    _, config, tensors = GUARD_FILE.read(digit_guard_file)
    edit(config)
    GUARD_FILE.write(tmp_path / "guard", config, tensors)
    with pytest.raises(dg.DepthguardError, match=cause):
        dg.Guard.load(tmp_path / "guard", lenet)


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        ("guard", None, "guard cannot be null"),
        ("guard/spec", 7, "guard/spec cannot be 7"),
        ("guard/fpr", "0.05", 'guard/fpr cannot be "0.05"'),
        ("guard/fpr", math.nan, "guard/fpr is not between"),
        ("guard/seed", 1.5, "guard/seed cannot be 1.5"),
        ("guard/seed", True, "guard/seed cannot be true"),
        ("guard/calibration", "elsewhere", "names no tensor"),
        ("guard/images", [], "guard/images cannot be"),
        ("guard/images", {}, "lacks a part"),
        ("guard/model/classes", ["one"], "another count"),
        ("guard/model/preprocessing/size", [28], "has 1 items, not 2"),
        ("guard/model/preprocessing/size", None, "no valid input shape"),
        ("guard/model/preprocessing/std", [0], "no valid normalisation"),
        ("guard/model/preprocessing/bits", 40, "no valid bits"),
        ("guard/model/probes", "guard/calibration", "not a table of float32 logits"),
        ("guard/per_class", {"labels": "guard/calibration", "fewest": 19}, "one label for each score"),
        ("guard/per_class", {"labels": "guard/images/calibration", "fewest": 19}, "that the model lacks"),
        ("detector/combination", {}, "detector/combination/weight is missing"),
        ("detector/combination/bias", None, "bias cannot be null"),
    ],
)
def test_a_wrong_value_is_refused_in_one_line(digit_guard_file, lenet, tmp_path, place, value, cause):
    _, config, tensors = GUARD_FILE.read(digit_guard_file)
    *parents, key = place.split("/")
    holder = config
    for parent in parents:
        holder = holder[parent]
    holder[key] = value
    GUARD_FILE.write(tmp_path / "guard", config, tensors)

    with pytest.raises(dg.DepthguardError, match=cause) as refusal:
        dg.Guard.load(tmp_path / "guard", lenet)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda scores: torch.cat([scores, torch.tensor([math.nan])]), "NaN"),
        (lambda scores: torch.cat([scores, torch.tensor([math.inf])]), "infinite"),
        (lambda scores: scores.flip(0), "not sorted"),
        (lambda scores: scores[:0], "empty"),
        (lambda scores: scores[None], "not a list"),
        (lambda scores: scores.long(), "not a list"),
    ],
)
def test_a_calibration_that_keeps_no_promise_is_refused(digit_guard_file, tmp_path, spoil, cause, cli):
    _, config, tensors = GUARD_FILE.read(digit_guard_file)
    tensors["guard/calibration"] = spoil(tensors["guard/calibration"])
    GUARD_FILE.write(tmp_path / "guard", config, tensors)

    status, _, error = cli("inspect", tmp_path / "guard")
    assert status == 2 and cause in error and error.count("\n") == 1


@pytest.mark.parametrize("config", [[], {"guard": 1}, {"guard": {"spec": "attackdist"}, "detector": {}}])
def test_an_old_file_that_cannot_be_migrated_is_refused(tmp_path, config):
    replace(GUARD_FILE, version=1).write(tmp_path / "guard", config, {})

    with pytest.raises(dg.DepthguardError, match="does not follow format version 1"):
        dg.Guard.load(tmp_path / "guard")


def test_a_guard_opens_after_its_detector_has_lost_an_option(digit_guard_file, lenet, tmp_path):
    _, config, tensors = GUARD_FILE.read(digit_guard_file)
    config["guard"]["spec"] = "hamper:retired=1"
    GUARD_FILE.write(tmp_path / "guard", config, tensors)

    assert dg.Guard.load(tmp_path / "guard", lenet).detector == "hamper:retired=1"


def test_a_missing_file(tmp_path):
    with pytest.raises(dg.DepthguardError, match="does not exist"):
        dg.Guard.load(tmp_path / "guard")


def test_a_file_never_imports_the_code_that_it_names(digit_guard_file, tmp_path):
    (tmp_path / "net.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    _, config, tensors = GUARD_FILE.read(digit_guard_file)
    config["guard"]["model"]["source"]["name"] = f"{tmp_path / 'net.py'}:build"
    GUARD_FILE.write(tmp_path / "guard", config, tensors)
    with pytest.raises(dg.DepthguardError, match="never imports"):
        dg.Guard.load(tmp_path / "guard")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_whole(digit_guard, tmp_path, monkeypatch, failure):
    def fail(_):
        raise failure

    (tmp_path / "guard").write_bytes(b"the old guard")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        digit_guard.save(tmp_path / "guard")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"the old guard"]
