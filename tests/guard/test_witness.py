"""A second model, as the guard checks it, remembers it and hands it to the detector."""

import copy
import json
import pickle
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn

import depthguard as dg
from depthguard.adaptive.attackers import own_guard
from depthguard.adaptive.defence import Defence
from depthguard.api.guard import fitted
from depthguard.attacks.problem import margin
from depthguard.cli.model_options import Flags, ModelFlags
from depthguard.detectors.base import Detector, Scored
from depthguard.detectors.registry import DETECTORS

NAMES = list("abcdefghij")


@dataclass
class Dissent(Detector):
    """How far the witness is from giving the model's label."""

    uses_reference = False
    uses_witness = True

    @classmethod
    def fit(cls, context):
        assert not context.classifier.witness.model.training
        return cls()

    def score(self, classifier, x):
        logits = classifier(x)
        return Scored(logits, -margin(classifier.witness(x), logits.argmax(1)))


@pytest.fixture(autouse=True)
def dissent(monkeypatch):
    monkeypatch.setitem(DETECTORS.entries, "dissent", Dissent)


@pytest.fixture(scope="module")
def second_model(lenet):
    model = copy.deepcopy(lenet.model)
    rng = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data *= 1 + 0.4 * torch.randn(weight.shape, generator=rng)
    return model.train()


@pytest.fixture
def holdout(digits):
    return digits[0][:200], digits[1][:200]


@pytest.fixture
def guard(lenet, second_model, holdout):
    return dg.Guard(lenet, "dissent", witness=dg.Classifier(second_model)).fit(holdout)


def floats(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 255


def with_outputs(model, order):
    choose = nn.Linear(10, len(order), bias=False)
    choose.weight.data = torch.eye(10)[order]
    return nn.Sequential(model, choose)


@pytest.mark.parametrize(("own", "used"), [((None, None), (0.02, 0.9)), ((0.05, 1.1), (0.05, 1.1))])
def test_it_has_its_own_normalisation_or_else_the_models(lenet, second_model, holdout, own, used):
    classifier = dg.Classifier(lenet.model, 0.02, 0.9)
    witness = dg.Classifier(second_model, *own)
    guard = dg.Guard(classifier, "dissent", witness=witness).fit(holdout)

    x = floats(holdout[0][:20])
    expected = -margin(dg.Classifier(second_model, *used)(x), classifier(x).argmax(1))
    assert guard.check(x).score == pytest.approx(expected.numpy(), abs=1e-4)
    assert second_model.training
    assert witness.preprocessing == dg.Classifier(second_model, *own).preprocessing


def test_it_is_remembered_and_another_is_refused(guard, lenet, second_model, holdout, tmp_path):
    path = tmp_path / "guard"
    guard.save(path)
    loaded = dg.Guard.load(path, witness=dg.Classifier(second_model))

    assert loaded.describe() == guard.describe() and guard.describe()["witness"]["accuracy"] > 0.6
    assert np.array_equal(loaded.check(holdout).score, guard.check(holdout).score)
    assert np.array_equal(pickle.loads(pickle.dumps(loaded)).check(holdout).score, guard.check(holdout).score)

    for witness, cause in [
        (None, "name it with --witness, or pass the witness to Guard.load"),
        (lenet, "a witness with other weights"),
        (dg.Classifier(second_model, 0.5, 1), "witness was fitted with the normalisation mean"),
        (second_model, "wrap the witness"),
    ]:
        with pytest.raises(dg.DepthguardError, match=cause):
            dg.Guard.load(path, lenet, witness)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (
            lambda model: dg.Classifier(with_outputs(model, list(range(9)))),
            "has 9 classes and the model has 10",
        ),
        (lambda model: dg.Classifier(with_outputs(model, [*range(1, 10), 0])), "agrees with the model on"),
        (lambda model: dg.Classifier(with_outputs(model, [1, 0, *range(2, 10)])), "mostly sees class 1"),
        (lambda model: dg.Classifier(model, classes=NAMES[::-1]), "'a' to the model and 'j' to the witness"),
        (lambda model: dg.Classifier(nn.Conv2d(3, 10, 28)), "witness cannot take the model's images"),
        (lambda model: dg.Classifier(copy.deepcopy(model).to("meta")), "put both on one device"),
        (lambda model: model, "wrap the witness"),
    ],
)
def test_a_witness_for_other_classes_is_refused(lenet, second_model, holdout, make, cause):
    classifier = dg.Classifier(lenet.model, classes=NAMES)

    with pytest.raises(dg.DepthguardError, match=cause):
        dg.Guard(classifier, "dissent", witness=make(second_model)).fit(holdout)


def test_a_weak_witness_or_another_spelling_is_accepted(lenet, second_model, holdout, recwarn):
    merging = with_outputs(second_model, list(range(10)))
    merging[1].weight.data[4] = 0
    witness = dg.Classifier(merging, classes=[f"{name.upper()}, a letter" for name in NAMES])

    dg.Guard(dg.Classifier(lenet.model, classes=NAMES), "dissent", witness=witness, per_class=True).fit(
        holdout
    )
    assert not recwarn.list


def test_a_witness_of_doubtful_use_gets_a_warning(lenet, second_model, holdout, digit_guard_file):
    witness = dg.Classifier(second_model, classes=[f"LABEL_{label}" for label in range(10)])

    with pytest.warns(dg.DepthguardWarning, match="10 class names differ"):
        dg.Guard(dg.Classifier(lenet.model, classes=NAMES), "dissent", witness=witness).fit(holdout)
    with pytest.warns(dg.DepthguardWarning, match="no second opinion: name another"):
        dg.Guard(lenet, "dissent", witness=lenet).fit(holdout)
    with pytest.warns(dg.DepthguardWarning, match="the witness is not used"):
        assert dg.Guard(lenet, "softmax", witness=witness).fit(holdout).describe()["witness"] is None
    with pytest.warns(dg.DepthguardWarning, match="fitted without a witness"):
        assert dg.Guard.load(digit_guard_file, lenet, witness).witness is None


class Hidden(nn.Module):
    """Keeps its weights out of its state, as a frozen module or another runtime does."""

    def __init__(self, model):
        super().__init__()
        self.run = model.forward

    def forward(self, x):
        return self.run(x)


def test_models_that_hide_their_weights_are_told_apart_by_their_answers(
    lenet, second_model, holdout, recwarn
):
    def fit(witness):
        classifier = dg.Classifier(Hidden(lenet.model))
        dg.Guard(classifier, "dissent", witness=dg.Classifier(Hidden(witness)), per_class=True).fit(holdout)

    fit(copy.deepcopy(second_model).eval())
    assert not recwarn.list
    with pytest.warns(dg.DepthguardWarning, match="no second opinion: name another"):
        fit(lenet.model)


def test_the_white_box_attack_goes_through_the_witness(guard, lenet, second_model, digits):
    x, y = floats(digits[0][1000:1012]).requires_grad_(), digits[1][1000:1012]
    defence = replace(Defence.of(guard), dispute_threshold=None)
    dissent = -margin(dg.Classifier(second_model)(x), lenet(x).argmax(1))
    (expected,) = torch.autograd.grad(dissent.sum(), x)
    torch.testing.assert_close(defence.score_gradient(x)[1] * defence.spread, expected)

    attacked = dg.attack_guard(guard, (x.detach(), y), "adaptive:eps=64/255,steps=20,method=penalty")
    witnessed = dg.Classifier(second_model)(floats(attacked.x)).argmax(1).numpy()
    assert attacked.success.sum() >= 9 and (witnessed != y)[attacked.success].mean() > 0.8


def test_the_attackers_own_guard_has_the_same_witness(guard, second_model, digits):
    own = own_guard(guard).fit(digits[0][200:300])

    assert fitted(own).classifier.witness.model is second_model and own.seed != guard.seed


def test_the_commands_find_the_witness(cli, lenet_weights, second_model, holdout, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("holdout.npz", x=holdout[0], y=holdout[1])
    torch.save(second_model.state_dict(), "second.pt")
    model = ("--model", "zoo:lenet5", "--weights", lenet_weights, "--mean", 0.01, "--std", 0.99)
    fit = ("fit", *model, "--data", "holdout.npz", "--detector", "dissent", "--out", "guard")
    witness = ("--witness", "zoo:lenet5", "--witness-weights", "second.pt")

    assert "give --witness," in cli(*fit, *witness[2:])[2]
    assert "weights with --witness-weights" in cli(*fit, *witness[:2])[2]
    assert "also an input" in cli(*fit, *witness, "--out", "second.pt")[2]
    attack = ("attack", *model, *witness, "--data", "holdout.npz", "--attack", "fgsm")
    assert "also an input" in cli(*attack, "--out", "second.pt")[2]

    status, out, _ = cli(*fit, *witness)
    assert status == 0 and "and the witness's" in out
    assert json.loads(cli("inspect", "guard", "--json")[1])["witness"]["mean"] == [0.01]
    assert "witness source: zoo:lenet5" in cli("inspect", "guard")[1]
    status, scanned, _ = cli("scan", "guard", "holdout.npz")
    assert status == 0

    moved = (tmp_path / "second.pt").rename(tmp_path / "moved.pt")
    assert cli("scan", "guard", "holdout.npz")[0] == 2
    assert cli("scan", "guard", "holdout.npz", "--witness-weights", moved)[1] == scanned

    # A Ray worker is sent the options, and opens the guard itself.
    sent = pickle.loads(pickle.dumps(ModelFlags(witness=Flags(weights=moved))))
    assert sent.guard(tmp_path / "guard").witness is not None


def test_a_witness_takes_the_flags_that_the_model_does(
    cli, lenet_weights, second_model, holdout, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    np.savez("holdout.npz", x=holdout[0], y=holdout[1])
    torch.save(second_model.state_dict(), "second.pt")
    (tmp_path / "net.py").write_text(
        "from depthguard.models.zoo import LeNet5\n"
        "class Pair(LeNet5):\n"
        "    def forward(self, x):\n"
        "        return x.flatten(1)[:, :10], super().forward(x).softmax(1)\n"
    )

    model = ("--model", "zoo:lenet5", "--weights", lenet_weights)
    witness = ("--witness", "net.py:Pair", "--witness-weights", "second.pt")
    reading = ("--witness-output", "1", "--witness-probabilities")
    assert (
        cli(
            "fit",
            *model,
            *witness,
            *reading,
            "--data",
            "holdout.npz",
            "--detector",
            "dissent",
            "--out",
            "guard",
        )[0]
        == 0
    )

    facts = json.loads(cli("inspect", "guard", "--json")[1])["witness"]
    assert (facts["output"], facts["probabilities"]) == ("1", True) and facts["accuracy"] > 0.8
    assert cli("scan", "guard", "holdout.npz", *witness)[0] == 0
    assert "was fitted with" in cli("scan", "guard", "holdout.npz", *witness, "--witness-logits")[2]
