"""The entry point, on a data folder of digits."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.torch import save_file
from sklearn.metrics import roc_auc_score

import depthguard as dg
from benchmarks import attackdist, common, hamper
from benchmarks.__main__ import commands, main
from benchmarks.common import cases, data

FEW = ["--data=mnist", "--few", "--images=20"]


@pytest.fixture(scope="module")
def folder(lenet, all_digits, tmp_path_factory):
    """The holdout starts with digits that `lenet` was not trained on, and the test rows are all such."""
    x, y = all_digits
    order = np.r_[3000:4000, 0:3000, 4000:5000]

    folder = tmp_path_factory.mktemp("data")
    (folder / "mnist").mkdir()
    np.savez(folder / "mnist/test.npz", x=x[order], y=y[order])
    np.savez(folder / "mnist/train.npz", x=x[:500], y=y[:500])
    weights = {key: value.contiguous() for key, value in lenet.model.state_dict().items()}
    save_file(weights, folder / "mnist/lenet5.safetensors")

    return folder


@pytest.fixture
def run(folder, monkeypatch, tmp_path, capsys):
    """Gives what a command prints, and how many cases it had to measure."""
    monkeypatch.setattr(data, "DATA", folder)

    def run(*arguments):
        main([*arguments, f"--out={tmp_path}"])
        printed, log = capsys.readouterr()
        return printed, log.count("CPU s")

    return run


def cells(printed, label):
    """Of the last table row that starts with the label."""
    line = [line for line in printed.splitlines() if line.startswith(f"| {label} |")][-1]
    return line.strip("| ").split(" | ")[1:]


def value(cell):
    return float(cell.split()[0])


def test_help_lists_every_command_and_each_has_a_main():
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", "--help"], cwd=common.ROOT, capture_output=True, text=True
    )

    assert {"attacks", "data", "fusion", "hamper", "show", "two-draws"} <= set(commands())
    for name, file in commands().items():
        assert f"\n{name} " in done.stdout
        assert "\ndef main(" in file.read_text("utf-8")


def test_a_figure_is_that_of_the_guards_scores_on_the_test_rows(run, lenet, all_digits, tmp_path):
    printed, _ = run("attackdist", *FEW, "--norm=Linf", "--detector=softmax")

    x, y = all_digits
    test = x[4000:4020], y[4000:4020]
    guard = dg.Guard(lenet, "softmax").fit(x[3000:3100])
    attacked = [
        dg.attack(lenet, test, spec, rounded=False) for spec in attackdist.attack_specs("mnist", "Linf")
    ]
    scores = [guard.check(made.x[made.success]).score for made in attacked]

    expected = []
    for positives in [*scores, np.concatenate(scores)]:
        labels = [0] * 20 + [1] * len(positives)
        expected.append(100 * roc_auc_score(labels, [*guard.check(test[0]).score, *positives]))

    assert [value(cell) for cell in cells(printed, "`softmax`")[:4]] == pytest.approx(expected, abs=0.3)
    assert cells(printed, "*published*")[:4] == ["*58*", "*59*", "*88*", "*57*"]
    assert list((tmp_path / "cache").glob("pgd-*.safetensors"))


def test_a_rerun_resumes_unless_the_sizes_the_code_or_the_data_changed(run, folder, monkeypatch):
    command = ["attackdist", *FEW, "--norm=Linf", "--detector=softmax"]
    printed, measured = run(*command)
    assert measured == 1
    assert run(*command) == (printed, 0)
    assert run(*command, "--clean=21")[1] == 1

    os.utime(folder / "mnist/test.npz", (1, 1))
    assert run(*command) == (printed, 1)

    monkeypatch.setattr(cases, "_code_digest", lambda file: "edited")
    assert run(*command) == (printed, 1)


def test_show_prints_a_finished_run_without_the_data(run, monkeypatch, tmp_path):
    with pytest.raises(SystemExit, match="no such finished run"):
        run("show")

    printed, _ = run("square", *FEW, "--images=4", "--detector=softmax", "--alpha=0", "--alpha=1")
    assert cells(printed, "`softmax`")[0] == "1"

    monkeypatch.setattr(data, "DATA", tmp_path / "nowhere")
    shown, measured = run("show", "square")
    assert printed in shown and "python -m benchmarks square --data=mnist" in shown
    assert measured == 0


def test_missing_data_is_one_line(run):
    with pytest.raises(SystemExit, match=r"error: .*cifar100/test.npz is missing"):
        run("hamper", "--data=cifar100")


def test_two_draws_separate_clean_images_from_themselves(run):
    printed, _ = run("two-draws", *FEW, "--holdout=100", "--clean=60", "--attack=fgsm:eps=0.25")
    one, two = map(value, cells(printed, "The same clean images"))

    assert one == 50 and two > 95


@pytest.mark.parametrize("setting", ["blind", "aware"])
def test_a_norms_figure_is_the_mean_of_its_attacks(run, monkeypatch, tmp_path, setting):
    specs = ["fgsm:eps=0.25", "fgsm:eps=0.5", "fgsm:norm=1,eps=0.01"]
    monkeypatch.setattr(hamper, "hamper_paper", lambda shape, n_classes: specs)
    printed, _ = run("hamper", *FEW, f"--setting={setting}", "--detector=lid")

    stored = json.loads(next((tmp_path / "hamper").glob("*.json")).read_bytes())
    guard = stored["guards"]["lid"]
    l1, _, linf, _, overall = cells(printed, "`lid`")[:5]

    assert guard["fits"] == (3 if setting == "aware" else 1)
    assert l1 == "–" and overall == f"{linf}, 2 of 3"
    assert value(linf) == pytest.approx(100 * guard["groups"]["L∞"]["mean"]["auroc"], abs=0.05)


def test_a_guard_can_only_raise_the_price_of_evasion(run):
    printed, _ = run("adaptive", "--data=mnist", "--few", "--detector=softmax", "--norm=2", "--file-only")
    knowledge, *_, price = cells(printed, "`softmax`")

    assert knowledge == "file"
    assert float(price.strip("≥ ×")) >= 1


def test_the_monitor_marks_a_plain_attack_and_not_the_traffic_around_it(run):
    sizes = ["--data=mnist", "--few", "--detector=softmax", "--runs=2"]
    printed, _ = run("probing", *sizes, "--part=plain", "--defence=monitor")

    assert cells(printed, "`nes`, all 2 runs") == ["100.0"]
    assert cells(printed, "Honest images marked, the most in a stream") == ["0"]
