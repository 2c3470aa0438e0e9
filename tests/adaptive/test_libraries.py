"""foolbox, ART and AutoAttack, unchanged, against a guard as a module."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import depthguard as dg
from depthguard.adaptive.search import judge
from depthguard.numerics.norms import size, to_8_bit

foolbox = pytest.importorskip("foolbox")
art = pytest.importorskip("art.attacks.evasion")
estimators = pytest.importorskip("art.estimators.classification")
autoattack = pytest.importorskip("pyautoattack")

PAGE = (Path(__file__).parents[2] / "docs/evaluation.md").read_text("utf-8").partition("## Other people")[2]
SETUP, *EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
EPS = 20 / 255

pytestmark = pytest.mark.filterwarnings("ignore:the model predicts class 0")


@pytest.fixture(scope="module")
def problem(flatland):
    """A guard that flags the shortest way to a wrong label, and images that it passes."""
    guard = flatland.guard()
    rows = np.flatnonzero(~guard.check(flatland.x).flagged)[:8]
    return guard, flatland.x[rows], flatland.y[rows]


def estimator(module, n_classes):
    loss = torch.nn.CrossEntropyLoss()
    return estimators.PyTorchClassifier(module, loss, (1, 16, 16), n_classes, clip_values=(0, 1))


@pytest.mark.parametrize("example", EXAMPLES, ids=["foolbox", "art", "autoattack"])
def test_the_pages_examples_evade(lenet, digits, example):
    guard = dg.Guard(lenet, "softmax", fpr=0.2).fit(digits[0][:200])
    x = torch.from_numpy(digits[0][1000:1004]).permute(0, 3, 1, 2).contiguous() / 255
    names = {"guard": guard, "x": x, "y": torch.from_numpy(guard.check(x).label), "eps": 76 / 255}

    exec(SETUP + example, names)
    assert names["evades"](names["attacked"]).all()


def test_an_untargeted_attack_is_merely_rejected_unless_the_module_has_the_labels(problem):
    guard, x, y = problem
    attack = foolbox.attacks.DDNAttack()

    model = foolbox.PyTorchModel(dg.as_module(guard, rounded=True), (0, 1))
    _, attacked, success = attack(model, x, y, epsilons=None)
    assert success.all() and guard.check(to_8_bit(attacked)).flagged.all()

    model = foolbox.PyTorchModel(dg.as_module(guard, labels=y, rounded=True), (0, 1))
    _, attacked, success = attack(model, x, y, epsilons=None)
    assert success.all() and judge(guard, to_8_bit(attacked), y).all()


@pytest.mark.parametrize("targeted", [False, True])
def test_foolbox_finds_the_distance_to_the_wedge(flatland, problem, targeted):
    guard, x, y = problem
    normals = torch.stack([flatland.lead, flatland.weight])
    limits = torch.tensor([flatland.lead.sum() / 2, guard.threshold]) - x.flatten(1) @ normals.T
    exact = size(limits @ normals.pinverse().T, 2)

    model = foolbox.PyTorchModel(dg.as_module(guard, labels=None if targeted else y), (0, 1))
    criterion = foolbox.TargetedMisclassification(1 - y) if targeted else y
    attacked = foolbox.attacks.DDNAttack(steps=150).run(model, x, criterion)

    ratio = size(attacked - x, 2) / exact
    assert judge(guard, attacked, y).all()
    assert ratio.min() > 0.999 and ratio.max() < 1.2  # its radius moves in steps of 5%


@pytest.mark.parametrize("targeted", [False, True])
def test_art_evades(problem, targeted):
    guard, x, y = problem
    model = estimator(dg.as_module(guard, labels=None if targeted else 0, rounded=True), 2 + targeted)
    attack = art.AutoProjectedGradientDescent(
        model, np.inf, EPS, EPS / 4, 40, targeted, 1, loss_type="cross_entropy", verbose=False
    )
    attacked = attack.generate(x.numpy(), np.eye(2 + targeted)[1 - y if targeted else y])

    assert judge(guard, to_8_bit(torch.from_numpy(attacked)), y).all()


def test_art_gets_each_classes_gradient(flatland, problem):
    guard, x, _ = problem
    gradients = estimator(dg.as_module(guard), 3).class_gradient(x.numpy()).reshape(len(x), 3, -1)

    assert np.allclose(gradients[:, 0] - gradients[:, 1], flatland.lead, atol=1e-5)
    assert np.corrcoef(gradients[0, 2] - gradients[0, 0], flatland.weight)[0, 1] > 0.999


@pytest.mark.parametrize("name", ["apgd-ce", "fab", "square"])
def test_each_success_of_autoattack_is_an_evasion(problem, name):
    guard, x, y = problem
    module = dg.as_module(guard, labels=0, rounded=True)
    attack = autoattack.AutoAttack(module, attacks=[name], eps=2 * EPS, seed=0, version="custom")
    attack.apgd.n_restarts = attack.fab.n_restarts = 1
    attack.square.n_queries = 300

    attacked, labels = attack.run_standard_evaluation(x, y)
    assert torch.equal(judge(guard, to_8_bit(attacked), y), labels != y)
    assert (labels != y).sum() >= 6
