"""Which of a model's outputs are its logits, and what kind of numbers they are."""

import warnings
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

import depthguard as dg
from depthguard.guard.file.stored import GUARD_FILE

pytestmark = pytest.mark.filterwarnings("error::depthguard.errors.DepthguardWarning")

Pair = namedtuple("Pair", "features scores")


class Returning(nn.Module):
    def __init__(self, model, shape):
        super().__init__()
        self.model = model
        self.shape = shape

    def forward(self, x):
        return self.shape(self.model(x))


def features(logits, copies=3):
    """Their largest is never at the predicted class."""
    return logits.roll(1, 1).repeat(1, copies).relu()


def features_first(logits):
    return features(logits), logits


@pytest.fixture(scope="module")
def holdout(digits):
    return digits[0][:120], digits[1][:120]


@pytest.fixture(scope="module")
def images(digits):
    return digits[0][120:150]


@pytest.fixture(scope="module")
def expected(lenet, holdout, images):
    return fit(lenet, holdout).check(images)


def fit(classifier, data):
    return dg.Guard(classifier, "softmax", fpr=0.1).fit(data)


@pytest.mark.parametrize(
    ("shape", "output"),
    [
        (features_first, 1),
        (lambda logits: (logits, features(logits)), 0),
        (lambda logits: {"embedding": features(logits), "heads": {"a.b": logits}}, "heads.0"),
    ],
)
def test_one_of_several_outputs_must_be_named(shape, output, lenet, holdout, images, expected, tmp_path):
    model = Returning(lenet.model, shape)
    for work in (fit, lambda classifier, data: dg.attack(classifier, data, "fgsm")):
        with pytest.raises(dg.DepthguardError, match=r"\(N×10\).* could each be its logits.*--output"):
            work(dg.Classifier(model), holdout)

    guard = fit(dg.Classifier(model, output=output), holdout)
    guard.save(tmp_path / "guard")

    assert np.array_equal(guard.check(images).score, expected.score)
    assert np.array_equal(
        dg.Guard.load(tmp_path / "guard", dg.Classifier(model)).check(images).score, expected.score
    )
    assert np.array_equal(dg.attack(guard.classifier, images, "fgsm").x, dg.attack(lenet, images, "fgsm").x)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (features_first, {"classes": list("0123456789")}),
        (features_first, {"output": 1}),
        (lambda logits: Pair(*features_first(logits)), {"output": "scores"}),
        (lambda logits: {"logits": features(logits), "heads": [logits]}, {"output": "heads.0"}),
        (lambda logits: (logits.softmax(1), logits), {}),
    ],
)
def test_other_evidence_needs_no_labels(shape, options, lenet, holdout, images, expected):
    guard = fit(dg.Classifier(Returning(lenet.model, shape), **options), holdout[0])

    assert np.array_equal(guard.check(images).score, expected.score)


@pytest.mark.parametrize("given", [None, 0])
def test_a_stored_guard_that_names_no_output_reads_the_first(
    given, lenet, holdout, images, expected, tmp_path
):
    model = Returning(lenet.model, lambda logits: (logits, logits.flip(1)))
    fit(dg.Classifier(model, output=0), holdout).save(tmp_path / "guard")
    _, config, tensors = GUARD_FILE.read(tmp_path / "guard")
    config["guard"]["model"]["outputs"]["name"] = None
    GUARD_FILE.write(tmp_path / "guard", config, tensors)

    guard = dg.Guard.load(tmp_path / "guard", dg.Classifier(model, output=given))
    assert np.array_equal(guard.check(images).label, expected.label)


def test_evaluate_attacks_the_output_that_the_guard_reads(lenet, holdout, digits, tmp_path):
    model = Returning(lenet.model, lambda logits: (features(logits), logits, logits / 2))
    fit(dg.Classifier(model, output=1), holdout).save(tmp_path / "guard")
    guard = dg.Guard.load(tmp_path / "guard", dg.Classifier(model))

    test = digits[0][200:240], digits[1][200:240]
    options = {"suite": "none", "attacks": "fgsm:eps=0.2", "adaptive": False}
    assert (
        dg.evaluate(guard, test, **options)["attacks"]
        == dg.evaluate(fit(lenet, holdout), test, **options)["attacks"]
    )


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        (features_first, {"output": 2}, "no output '2': choose among 0, 1"),
        (features_first, {"output": "count"}, "no float tensor as its output count"),
        (torch.clone, {"output": 0}, "leave out --output"),
        (torch.clone, {"output": -1}, "position from 0 up"),
        (torch.clone, {"probabilities": "yes"}, "True or False"),
        (torch.clone, {"probabilities": True}, "not between 0 and 1"),
        (lambda logits: logits.softmax(1), {}, "--probabilities"),
        (torch.sigmoid, {}, "multi-label"),
        (torch.sigmoid, {"probabilities": True}, "multi-label"),
        (lambda logits: nn.functional.layer_norm(logits, (10,)).sigmoid(), {}, "multi-label"),
        (torch.clone, {"bgr": True}, "leave out --bgr"),
        (torch.clone, {"bits": 17}, "from 8 to 16"),
    ],
)
def test_what_cannot_be_read_names_the_option(shape, options, cause, lenet, holdout):
    with pytest.raises(dg.DepthguardError, match=cause):
        fit(dg.Classifier(Returning(lenet.model, shape), **options), holdout)


def test_declared_probabilities_are_guarded_as_their_logits_are(lenet, holdout, images, expected):
    classifier = dg.Classifier(nn.Sequential(*lenet.model, nn.Softmax(1)), probabilities=True)

    assert np.allclose(fit(classifier, holdout).check(images).score, expected.score, atol=1e-6)
    assert classifier.profile((1, 28, 28)).layers[-1].kind == "Linear"

    ours, theirs = (dg.attack(model, images, "deepfool") for model in (classifier, lenet))
    assert np.array_equal(ours.success, theirs.success)


def test_probabilities_of_zero_and_one_give_finite_logits_and_gradients():
    x = torch.tensor([-200.0, 0.5, 200]).view(3, 1, 1, 1).requires_grad_()
    binary = nn.Sequential(nn.Flatten(), nn.Sigmoid())
    softmax = Returning(nn.Flatten(), lambda logit: torch.cat([0 * logit, logit], 1).softmax(1))

    for model in (binary, softmax):
        logits = dg.Classifier(model, probabilities=True)(x)
        assert torch.allclose(logits.softmax(1)[:, 1], x.flatten().sigmoid(), atol=1e-6)
        assert logits.isfinite().all() and torch.autograd.grad(logits[:, 0].sum(), x)[0].isfinite().all()


def test_declared_logits_are_not_doubted(lenet, holdout, images, expected):
    model = Returning(lenet.model, lambda logits: (logits / 20).sigmoid())

    assert np.array_equal(
        fit(dg.Classifier(model, probabilities=False), holdout).check(images).label, expected.label
    )


@pytest.mark.parametrize("order", [[2, 1, 0], [2, 1, 0, 3]])
def test_a_bgr_model_gets_rgb_images_reversed_after_their_normalisation(order):
    model = nn.Sequential(nn.Flatten(), nn.Linear(4 * len(order), 3))
    x = torch.rand(5, len(order), 2, 2)
    mean = torch.rand(len(order), 1, 1)

    assert torch.allclose(
        dg.Classifier(model, mean, 0.5, bgr=True)(x), model(((x - mean) / 0.5)[:, order]), atol=1e-6
    )


CODE = """
from torch import nn

class Net(nn.Linear):
    def forward(self, x):
        return x.flatten(1), super().forward(x.flatten(1)).softmax(1)

def build():
    return Net(12, 3)
"""


def test_the_flags_are_remembered_and_may_not_be_changed(cli, tmp_path):
    warnings.simplefilter("ignore")
    (tmp_path / "net.py").write_text(CODE)
    torch.save(nn.Linear(12, 3).state_dict(), tmp_path / "net.pt")
    np.save(tmp_path / "x.npy", np.random.randint(256, size=(60, 2, 2, 3), dtype=np.uint8))

    model = ("--model", f"{tmp_path / 'net.py'}:build")
    flags = ("--output", "1", "--probabilities", "--bgr")
    data = ("--weights", tmp_path / "net.pt", "--data", tmp_path / "x.npy")
    assert cli("fit", *model, *flags, *data, "--detector", "softmax", "--out", tmp_path / "guard")[0] == 0

    shown = cli("inspect", tmp_path / "guard")[1].splitlines()
    assert {"model bgr: True", "model output: 1", "model probabilities: True"} <= set(shown)

    scan = ("scan", tmp_path / "guard", tmp_path / "x.npy", *model)
    status, rows, _ = cli(*scan)
    assert status == 0 and cli(*scan, *flags)[:2] == (0, rows)

    for other in ("--output=0", "--logits"):
        status, _, error = cli(*scan, other)
        assert status == 2 and "was fitted with" in error
