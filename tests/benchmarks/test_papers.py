"""`papers`, on digits that stand in for each data set."""

from dataclasses import replace
from statistics import mean

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import savemat
from sklearn.metrics import roc_auc_score

import depthguard as dg
from benchmarks import common
from benchmarks.common import data
from benchmarks.papers import attackdist, authors_attacks, controls, costs, hamper, plan, published
from benchmarks.papers.aware import aware
from benchmarks.papers.study import blind, open_study
from depthguard.attacks.registry import ATTACKS

SPECS = ["fgsm:eps=0.125", "fgsm:eps=0.25"]


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(ATTACKS, "entries", dict(ATTACKS.entries))


@pytest.fixture
def setup(folder, monkeypatch, tmp_path):
    monkeypatch.setattr(data, "DATA", folder)
    return common.Setup("mnist", 100, 200, 40, 30, "cpu", tmp_path / "cache")


@pytest.fixture
def few(monkeypatch):
    """Two settings in place of the paper's 38, and a `fusion` that is fitted at once."""
    monkeypatch.setattr(plan, "FEW", replace(plan.FEW, images=20, fusion="fusion-clean:signals=confidence"))
    monkeypatch.setattr(hamper, "settings", lambda data: SPECS)
    monkeypatch.setattr(published, "_rows", lambda data, rows=published._rows: rows(data)[31:33])


def value(cell):
    return float(cell.split()[0])


@pytest.mark.parametrize("detector", ["hamper", "lid", "kd-bu:passes=4", "mahalanobis:step=0"])
def test_an_attack_aware_figure_is_that_of_compare(setup, detector):
    bench = setup.load()
    expected = dg.compare(
        bench.classifier,
        bench.holdout,
        bench.test,
        detector,
        reference=bench.reference,
        suite="none",
        setting="aware",
        attacks=SPECS,
        **setup.evaluation_options(),
    )["guards"][detector]["attacks"].values()

    ours = aware(setup, detector, SPECS, fitting=100).values()

    assert [item["auroc"] for item in ours] == pytest.approx([item["auroc"] for item in expected], abs=0.005)


def test_a_blind_figure_is_that_of_evaluate(setup):
    expected = common.evaluate(setup, "softmax", "none", SPECS)["guards"]["softmax"]["attacks"].values()
    ours = blind(setup, "softmax", SPECS).values()

    assert [item["auroc"] for item in ours] == [item["auroc"] for item in expected]


def test_accuracy_by_class_counts_verdicts_where_95_percent_are_caught(setup):
    study = open_study(setup)
    positives = study.negatives[:20]
    metrics = study.metrics(np.arange(40.0), np.arange(20.0) + 29.5, positives)

    assert sum(metrics["images_by_class"]) == 60
    assert sum(metrics["right_by_class"]) == 30 + 20
    assert (
        metrics["attacks_by_class"]
        == np.bincount(study.classifier(positives.load()).argmax(1), minlength=10).tolist()
    )


def test_a_mix_pools_the_float_attacks_that_succeed(setup, lenet, all_digits):
    specs = attackdist.attack_specs("mnist", "L∞", 0.5)
    run = attackdist.pooled(replace(setup, images=40), "softmax", specs)

    x, y = all_digits
    test = x[4000:4040], y[4000:4040]
    guard = dg.Guard(lenet, "softmax").fit(x[3000:3100])
    attacked = [dg.attack(lenet, test, spec, rounded=False) for spec in specs]
    scores = [guard.check(made.x[made.success]).score for made in attacked]

    expected = []
    for positives in [*scores, np.concatenate(scores)]:
        labels = [0] * 40 + [1] * len(positives)
        expected.append(100 * roc_auc_score(labels, [*guard.check(test[0]).score, *positives]))

    cells = attackdist.aurocs(run, attackdist.PUBLISHED["mnist", "L∞"]["softmax"])
    assert specs[-1] == "fgsm:eps=0.125"
    assert list(map(value, cells)) == pytest.approx(expected, abs=0.3)
    assert [cell.split()[-1] for cell in cells] == ["[58]", "[59]", "[88]", "[57]"]


@pytest.mark.parametrize(
    ("name", "column", "by_norm"),
    [  # Tables 1, 2 and 9
        ("cifar10", "aware lid", (57.9, 66.7, 94.2, 91.7)),
        ("cifar10", "aware kd-bu", (71.0, 70.5, 93.1, 81.4)),
        ("cifar10", "blind nss", (66.7, 68.0, 92.3, 93.8)),
        ("cifar10", "blind jtla", (61.1, 67.7, 62.5, 85.0)),
        ("cifar10", "blind hamper", (94.7, 92.3, 98.7, 80.3)),
        ("cifar100", "aware lid", (77.6, 66.5, 66.9, 98.4)),
        ("cifar100", "aware kd-bu", (69.5, 56.2, 67.1, 76.1)),
        ("cifar100", "blind nss", (69.7, 62.5, 69.1, 92.9)),
        ("cifar100", "blind jtla", (54.9, 58.4, 54.8, 60.2)),
        ("svhn", "aware lid", (64.9, 78.3, 97.5, 99.1)),
        ("svhn", "blind nss", (69.2, 71.5, 93.6, 99.8)),
        ("tiny-imagenet", "blind jtla", (44.9, 39.6, 37.5, 54.5)),
    ],
)
def test_the_published_settings_give_the_published_means(name, column, by_norm):
    results = hamper.Results(name, hamper.settings(name), {})
    figures = results.published(column)
    means = [mean(figures[spec] for spec in results.columns[norm]) for norm in hamper.NORMS]

    assert means == pytest.approx(by_norm, abs=0.11)


def test_dense_pgd_spreads_its_whole_budget_over_the_pixels(lenet, digits):
    grey = np.clip(digits[0][:4], 64, 192)
    authors_attacks.register()
    made = dg.attack(lenet, grey, "dense-pgd:norm=1,eps=5", rounded=False)
    change = np.abs(made.x - grey.transpose(0, 3, 1, 2) / 255).reshape(4, -1)

    assert change.sum(1) == pytest.approx([5] * 4, rel=1e-3)
    assert (change > 1e-6).mean() > 0.5


def test_the_authors_regression_is_least_squares_on_rows_of_unit_length():
    depths = np.random.default_rng(0).random((60, 5))
    is_attack = np.arange(40) % 2 == 0
    design = np.c_[depths / np.linalg.norm(depths, axis=1, keepdims=True), np.ones(60)]
    weights, *_ = np.linalg.lstsq(design[:40], is_attack.astype(float), rcond=None)

    score = controls.authors_regression(torch.from_numpy(depths[:40]), torch.from_numpy(is_attack))

    assert score(torch.from_numpy(depths[40:])).numpy() == pytest.approx(design[40:] @ weights)


def test_every_table_and_picture_of_hamper(run, cells, few, folder, monkeypatch, tmp_path):
    (tmp_path / "cifar10").symlink_to(folder / "mnist")
    monkeypatch.setattr(data, "DATA", tmp_path)
    monkeypatch.setitem(data.MODELS, "cifar10", data.MODELS["mnist"])
    monkeypatch.setattr("benchmarks.tools.data.PARTS", [])
    monkeypatch.setattr(hamper, "AWARE", hamper.AWARE[:4])
    monkeypatch.setattr(hamper, "HARDER_CW", ["cw:steps=5,searches=1", "fgsm:eps=0.3"])
    monkeypatch.setattr(hamper, "AUTHORS_FORMS", {SPECS[0]: "one-transform"})
    monkeypatch.setattr(hamper, "FOR_SHORTCUTS", SPECS)
    monkeypatch.setattr(costs, "BUDGET", "eps=0.3,steps=5")

    printed, _ = run("papers", "--few", "--paper=hamper", "--data=cifar10")

    l1, _, linf, _, overall, _ = cells(printed, "`lid`, aware")
    each = [value(cells(printed, f"`{spec}`")[3]) for spec in SPECS]
    assert l1 == "–" and linf == overall and linf.endswith("[98.9]")
    assert value(linf) == pytest.approx(mean(each), abs=0.1)

    one, two = map(float, cells(printed, "The clean images"))
    assert one == 50 and two > 95
    assert cells(printed, "HAMPER (halfspace-mass depth)")[1] == cells(printed, "`hamper`, blind")[4]
    assert Image.open(tmp_path / "papers/hamper.png").width > 1000

    monkeypatch.setattr(controls, "authors_regression", lambda *_: lambda rows: torch.zeros(len(rows)))
    printed, _ = run("papers", "--few", "--regression")
    assert [value(cells(printed, row)[-1]) for row in ("One draw", "Two draws a setting")] == [50, 50]


@pytest.mark.filterwarnings("ignore:the model's accuracy")
def test_svhn_goes_from_its_mat_files_to_a_table(run, cells, few, digits, monkeypatch, tmp_path):
    x = np.pad(digits[0], ((0, 0), (2, 2), (2, 2), (0, 0))).repeat(3, 3).transpose(1, 2, 3, 0)
    y = np.where(digits[1] == 0, 10, digits[1])[:, None]

    monkeypatch.setattr(data, "DATA", tmp_path / "data")
    monkeypatch.setattr(data, "TRAINED", tmp_path / "trained")
    monkeypatch.setattr(data, "FITTING_ROWS", 100)
    monkeypatch.setitem(data.MODELS, "svhn", data.Model("convnet", training=("--no-flip", "--epochs=2")))
    monkeypatch.setattr(hamper, "AWARE", ["lid"])
    monkeypatch.setattr(hamper, "BLIND", [])

    command = ["papers", "--few", "--data=svhn", f"--downloads={tmp_path}"]
    assert "SVHN has no figure: it needs test_32x32.mat, train_32x32.mat" in run(*command)[0]

    savemat(tmp_path / "train_32x32.mat", {"X": x[..., :400], "y": y[:400]})
    savemat(tmp_path / "test_32x32.mat", {"X": x[..., 400:560], "y": y[400:560]})
    with torch.random.fork_rng():
        printed, _ = run(*command)

    bench = common.load("svhn")
    right = bench.classifier(torch.from_numpy(bench.test[0]).permute(0, 3, 1, 2) / 255).argmax(1)
    assert np.array_equal(bench.test[1], digits[1][500:560])
    assert float(cells(printed, "SVHN")[0]) == pytest.approx(
        100 * np.mean(right.numpy() == bench.test[1]), abs=0.1
    )
    assert cells(printed, "`lid`, aware")[4].endswith("[99.8]")
