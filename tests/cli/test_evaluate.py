import json
import shlex

import numpy as np
import pytest

import depthguard as dg


@pytest.fixture
def test_file(digits, tmp_path):
    np.savez(tmp_path / "test.npz", x=digits[0][1000:1080], y=digits[1][1000:1080])
    return tmp_path / "test.npz"


def test_the_quick_suite_prints_a_table_and_a_verdict(cli, digit_guard_file, test_file, tmp_path):
    out = tmp_path / "[red]report"
    status, printed, _ = cli(
        "evaluate", digit_guard_file, "--data", test_file, "--out", out, "--max-attacked", 4, "--no-adaptive"
    )
    results = json.loads((out / "results.json").read_text())
    assert (status, results["suite"], len(results["attacks"])) == (0, "quick", 13)
    for expected in (*results["attacks"], *results["guards"]["guard"]["verdict"], str(out / "report.html")):
        assert expected in printed
    assert "Too few images were attacked" in printed
    assert (out / "report.html").exists()


def test_the_adaptive_suite_shows_each_attacker(cli, lenet, digits, test_file, tmp_path):
    dg.Guard(lenet, "softmax").fit(digits[0][:100]).save(guard := tmp_path / "guard.safetensors")
    status, printed, _ = cli(
        "evaluate", guard, "--data", test_file, "--out", tmp_path, "--suite", "adaptive", "--max-attacked", 2
    )
    page = (tmp_path / "report.html").read_text("utf-8")
    assert status == 0
    for expected in ("sends PGD on the model", "knows the method", "has the guard file", "in L2", "in L∞"):
        assert expected in printed
        assert expected in page


def test_a_bad_suite_is_one_line(cli, digit_guard_file, test_file, tmp_path):
    status, _, error = cli(
        "evaluate", digit_guard_file, "--data", test_file, "--out", tmp_path, "--suite", "x"
    )
    assert (status, error.count("\n")) == (2, 1)
    assert "choose from quick" in error


@pytest.mark.parametrize(
    ("limits", "expected", "last_line"),
    [
        ((), 0, "Wrote"),
        (("--min-caught", 0, "--max-false-alarms", 1), 0, "limits"),
        (("--max-false-alarms", 0), 1, "over the limit of 0%"),
        (("--min-caught", 1), 1, "under the limit of 100%"),
    ],
)
def test_limits_decide_the_exit_status(cli, lenet, digits, test_file, tmp_path, limits, expected, last_line):
    dg.Guard(lenet, "softmax", fpr=0.2).fit(digits[0][:100]).save(guard := tmp_path / "guard.safetensors")
    status, printed, _ = cli(
        *("evaluate", guard, "--data", test_file, "--out", tmp_path, "--suite", "none"),
        *("--attack", "fgsm:eps=0.3", "--no-adaptive", "--no-report", *limits),
    )
    assert status == expected
    assert last_line in printed.split("\n\n")[-2].splitlines()[-1]


def test_the_recorded_command_repeats_the_run(cli, digit_guard_file, test_file, tmp_path):
    out = tmp_path / "a folder"
    _, printed, _ = cli(
        *("evaluate", digit_guard_file, "--data", test_file, "--out", out, "--suite", "none", "--float"),
        *("--attack", "fgsm:eps=0.3", "--fpr", 0.2, "--fpr", 0.0001, "--seed", 3, "--max-clean", 30),
        *("--no-adaptive", "--no-report"),
    )
    assert "at 20%" in printed
    assert "0.01% needs 9,999" in printed

    command = shlex.split(json.loads((out / "results.json").read_text())["command"])
    assert command[:2] == ["depthguard", "evaluate"]
    assert cli(*command[1:])[1] == printed
