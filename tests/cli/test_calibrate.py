import shutil

import numpy as np
import pytest

import depthguard as dg


@pytest.fixture
def guard_file(digit_guard_file, tmp_path):
    return shutil.copy(digit_guard_file, tmp_path / "guard.safetensors")


def saved(x, folder):
    np.savez(folder / "new.npz", x=x)
    return folder / "new.npz"


def test_after_a_drift_the_promise_holds_again(cli, guard_file, digit_guard, digits, tmp_path):
    faded = digits[0][600:] // 3
    before = digit_guard.check(faded)
    data = saved(faded[:700], tmp_path)
    status, _, error = cli("calibrate", guard_file, "--data", data)
    assert status == 1 and "another source" in error

    status, out, _ = cli("calibrate", guard_file, "--data", data, "--force")
    assert status == 0 and f"flags {before.flagged[:700].mean():.1%} of these 700" in out
    after = dg.Guard.load(guard_file).check(faded)
    np.testing.assert_allclose(after.score, before.score, atol=1e-5)
    assert before.flagged[700:].mean() > 0.2
    assert 0.02 < after.flagged[700:].mean() < 0.09


def test_out_and_a_new_rate(cli, guard_file, digits, tmp_path):
    old, new = guard_file.read_bytes(), tmp_path / "new.safetensors"
    data = saved(digits[0][600:800], tmp_path)
    assert cli("calibrate", guard_file, "--data", data, "--fpr", 0.01, "--out", new)[0] == 0
    facts = dg.Guard.load(new).describe()
    assert (facts["fpr"], facts["images"]["calibration"]) == (0.01, 200)
    assert guard_file.read_bytes() == old


def test_a_failure_loses_nothing(cli, guard_file, digits, tmp_path):
    data = saved(digits[0][600:610], tmp_path)
    before = guard_file.read_bytes(), data.read_bytes()
    for options, cause in (([], "too few"), (["--out", data], "also an input")):
        status, _, error = cli("calibrate", guard_file, "--data", data, *options)
        assert status == 2 and cause in error
    assert (guard_file.read_bytes(), data.read_bytes()) == before


def test_a_clean_batch_replaces_the_file(cli, guard_file, digits, tmp_path):
    status, _, error = cli("calibrate", guard_file, "--data", saved(digits[0][600:920], tmp_path))
    assert status == 0 and error.count("\n") == 1 and "`disputed` keeps its old threshold" in error
    assert dg.Guard.load(guard_file).describe()["images"]["calibration"] == 320


def test_a_batch_with_outliers_leaves_the_file_as_it_is(cli, guard_file, digit_guard, digits, tmp_path):
    x = digits[0][600:920].copy()
    x[:24] = 255 - x[:24]
    data = saved(x, tmp_path)
    before = guard_file.read_bytes()

    for options in ([], ["--out", guard_file]):
        status, out, error = cli("calibrate", guard_file, "--data", data, *options)
        assert status == 1 and "attacks" in error and "would move" in error and "--force" in error

    status, _, error = cli("calibrate", guard_file, "--data", data, "--out", tmp_path / "new")
    assert status == 0 and error.startswith("warning") and guard_file.read_bytes() == before

    old, new = digit_guard.check(x).flagged, dg.Guard.load(tmp_path / "new").check(x).flagged
    assert f"keeps {(old & new).sum()} of those {old.sum()} flags" in out
