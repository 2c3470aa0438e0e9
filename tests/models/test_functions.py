"""Plain functions as models, and the stand-ins that lend them gradients."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import depthguard as dg
from depthguard.api.guard import fitted

FUSION = "fusion:signals=confidence+counter,effort=quick"


def as_function(model):
    return lambda batch: model(torch.from_numpy(batch)).detach().numpy()


def gradient(classifier, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(classifier(x)[:, 1].sum(), x)[0]


@pytest.fixture
def net():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(96, 3))


@pytest.fixture
def x():
    return torch.rand(5, 3, 6, 8)


@pytest.fixture(scope="module")
def similar(lenet):
    """LeNet with noise on its weights."""
    model = copy.deepcopy(lenet.model)
    for weight in model.parameters():
        weight += 0.2 * weight.std() * torch.randn_like(weight)

    return dg.Classifier(model)


ANSWERS = {
    "array": lambda y: y,
    "double": lambda y: y.astype(float),
    "lists": lambda y: y.tolist(),
    "list of arrays": list,
    "tensor": torch.from_numpy,
    "dict": lambda y: {"names": ["a"] * len(y), "scores": y.tolist()},
    "tuple": lambda y: (y.argmax(1), y),
    "read-only": lambda y: np.broadcast_to(y, y.shape),
}


@pytest.mark.parametrize("form", ANSWERS)
def test_a_function_gets_normalised_numpy_and_may_answer_in_many_forms(form, net, x):
    def predict(batch):
        assert type(batch) is np.ndarray and batch.dtype == np.float32 and batch.flags.c_contiguous
        answer = ANSWERS[form](as_function(net)(batch))
        batch[:] = 0
        return answer

    before = x.clone()
    assert torch.allclose(dg.Classifier(predict, 0.5, 0.25)(x), net((x - 0.5) / 0.25), atol=1e-5)
    assert torch.allclose(dg.Classifier(predict)(x[:1]), net(x[:1]), atol=1e-5)
    assert torch.equal(x, before)


@pytest.mark.parametrize("channels_last", [None, True])
def test_channels_last(channels_last, net, x):
    def predict(batch):
        return as_function(net)(batch.transpose(0, 3, 1, 2))

    assert torch.allclose(dg.Classifier(predict, channels_last=channels_last)(x), net(x), atol=1e-5)
    with pytest.raises(dg.DepthguardError, match="fails on images of shape 3×6×8"):
        dg.Classifier(predict, channels_last=False)(x)


def test_mistakes_get_one_line(net, x):
    mistakes = {
        "NumPy batch.*torch.nn.Module": lambda: dg.Classifier(lambda batch: net(batch))(x),
        "no float tensor": lambda: dg.Classifier(lambda batch: ["cat"] * len(batch))(x),
        "not logits": lambda: dg.Classifier(lambda batch: [3] * len(batch))(x),
        "probabilities=True": lambda: dg.Classifier(as_function(nn.Sequential(net, nn.Softmax(1))))(x),
        "load_classifier": lambda: dg.Classifier("model.onnx"),
        "is a type": lambda: dg.Classifier(nn.Linear),
        "leave out channels_last": lambda: dg.Classifier(net, channels_last=True),
        "wrap the stand-in": lambda: dg.Classifier(as_function(net), stand_in=net),
        "no gradients.*--stand-in": lambda: dg.attack(dg.Classifier(as_function(net)), x, "fgsm"),
    }
    for cause, mistake in mistakes.items():
        with pytest.raises(dg.DepthguardError, match=cause):
            mistake()


def test_a_guard_knows_its_function_by_its_answers(lenet, similar, digits, tmp_path):
    guard = dg.Guard(dg.Classifier(as_function(lenet.model)), "softmax").fit(digits[0][:100])
    guard.save(tmp_path / "guard")

    loaded = dg.Guard.load(tmp_path / "guard", dg.Classifier(as_function(lenet.model)))
    assert np.array_equal(loaded.check(digits[0][:9]).score, guard.check(digits[0][:9]).score)
    with pytest.raises(dg.DepthguardError, match="other outputs"):
        dg.Guard.load(tmp_path / "guard", dg.Classifier(as_function(similar.model)))


def test_values_are_the_models_and_gradients_the_stand_ins(net, x):
    other = nn.Sequential(nn.Flatten(), nn.Linear(144, 3))
    classifier = dg.Classifier(as_function(net), 0.5, 0.25, stand_in=dg.Classifier(other))

    assert torch.equal(classifier(x.clone().requires_grad_()), classifier(x))
    assert torch.allclose(gradient(classifier, x).flatten(1), other[1].weight[1] / 0.25)

    classifier = dg.Classifier(as_function(net), 0.5, 0.25, stand_in=dg.Classifier(other, 0, 2))
    assert torch.allclose(gradient(classifier, x).flatten(1), other[1].weight[1] / 2)


def test_a_model_with_gradients_keeps_to_its_own(lenet, similar, digits):
    x = torch.rand(2, 1, 28, 28)
    classifier = dg.Classifier(lenet.model, stand_in=similar)

    assert torch.equal(gradient(classifier, x), gradient(lenet, x))
    with pytest.warns(dg.DepthguardWarning, match="stand-in is not used"):
        dg.Guard(classifier, "softmax").fit(digits[0][:100])


def test_a_module_whose_gradients_are_zero_takes_the_stand_ins(net, x):
    class Rounding(nn.Module):
        def forward(self, x):
            return x.mul(255).round() / 255

    classifier = dg.Classifier(nn.Sequential(Rounding(), net), stand_in=dg.Classifier(net))
    assert torch.equal(gradient(classifier, x), gradient(dg.Classifier(net), x))


def test_attacks_are_judged_on_the_model(lenet, similar, digits):
    classifier = dg.Classifier(as_function(lenet.model), stand_in=similar)
    attacked = dg.attack(classifier, digits[0][:60], "fgsm:eps=0.1")
    labels = lenet(torch.from_numpy(attacked.x).permute(0, 3, 1, 2) / 255).argmax(1).numpy()

    assert 5 < attacked.success.sum() < 60
    assert np.array_equal(attacked.success, labels != attacked.y)


def test_a_stand_in_serves_the_training_attacks_and_never_the_scores(lenet, similar, digits, tmp_path):
    function = as_function(lenet.model)
    guard = dg.Guard(dg.Classifier(function, stand_in=similar), FUSION).fit(digits[0][:120])
    guard.save(tmp_path / "guard")

    assert "iterated" in fitted(guard).detector.trained_families()
    assert guard.describe()["details"]["signals"] == ["confidence"]

    alone = dg.Guard.load(tmp_path / "guard", dg.Classifier(function))
    assert np.array_equal(alone.check(digits[0][:9]).score, guard.check(digits[0][:9]).score)


def test_without_one_the_fit_says_that_the_guard_is_weaker(lenet, digits):
    with pytest.warns(dg.DepthguardWarning, match=r"much weaker.*--stand-in"):
        guard = dg.Guard(dg.Classifier(as_function(lenet.model)), FUSION).fit(digits[0][:120])

    assert "iterated" not in fitted(guard).detector.trained_families()


def test_an_evaluation_says_what_it_could_not_run_and_keeps_stand_ins_apart(lenet, similar, digits, tmp_path):
    function = as_function(lenet.model)
    dg.Guard(dg.Classifier(function), "softmax").fit(digits[0][:100]).save(tmp_path / "guard")

    def evaluate(stand_in):
        guard = dg.Guard.load(tmp_path / "guard", dg.Classifier(function, stand_in=stand_in))
        attacks = ["fgsm:eps=0.1", "square:eps=0.3,steps=5"]
        options = {"suite": "none", "attacks": attacks, "adaptive": False, "cache": tmp_path / "cache"}
        results = dg.evaluate(guard, digits[0][200:230], **options)
        return results["attacks"], [finding["title"] for finding in results["findings"]]

    attacks, titles = evaluate(None)
    assert len(attacks) == 1 and "The model gives no gradients" in titles

    for stand_in in (similar, lenet):
        attacks, titles = evaluate(stand_in)
        assert len(attacks) == 2 and "Gradients came from a stand-in" in titles
    assert len(list(tmp_path.glob("cache/fgsm-*.safetensors"))) == 2


def test_a_stand_in_for_another_task_is_refused(lenet, digits):
    function = as_function(lenet.model)
    stand_ins = {
        "has 3 classes": nn.Sequential(nn.Flatten(), nn.Linear(784, 3)),
        "agrees with the model on": nn.Sequential(nn.Flatten(), nn.Linear(784, 10)),
        "cannot take the model's images": nn.Conv2d(3, 10, 28),
        "no gradients either": function,
    }
    for cause, stand_in in stand_ins.items():
        with pytest.raises(dg.DepthguardError, match=cause):
            dg.Guard(dg.Classifier(function, stand_in=dg.Classifier(stand_in)), "softmax").fit(
                digits[0][:200]
            )


def test_an_untrained_stand_in_cannot_make_a_model_look_robust(lenet, digits, tmp_path):
    untrained = dg.Classifier(nn.Sequential(nn.Flatten(), nn.Linear(784, 10)))
    function = as_function(lenet.model)
    dg.Guard(dg.Classifier(function), "softmax").fit(digits[0][:100]).save(tmp_path / "guard")
    guard = dg.Guard.load(tmp_path / "guard", dg.Classifier(function, stand_in=untrained))
    images = digits[0][200:328]

    for run in (dg.attack, dg.attack_guard):
        with pytest.raises(dg.DepthguardError, match="agrees with the model on"):
            run(guard.classifier if run is dg.attack else guard, images, "fgsm:eps=0.2")

    with pytest.raises(dg.DepthguardError, match="agrees with the model on"):
        dg.evaluate(guard, images)


def test_the_commands_take_a_factory_of_a_function_and_a_stand_in(
    cli, lenet_weights, digits, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=digits[0][:100])
    (tmp_path / "client.py").write_text(
        "import torch, depthguard as dg\n"
        "def build():\n"
        f"    lenet = dg.load_classifier('zoo:lenet5', {str(lenet_weights)!r})\n"
        "    return lambda batch: lenet(torch.from_numpy(batch)).tolist()\n"
    )
    model = ["--model", "client.py:build", "--data", "data.npz"]
    stand_in = ["--stand-in", "zoo:lenet5", "--stand-in-weights", lenet_weights]
    attack = ["attack", *model, "--attack", "fgsm:eps=0.3", "--out", "attacked.npz"]

    assert "--stand-in" in cli(*attack)[2]
    assert "--stand-in-weights" in cli(*attack, *stand_in[:2])[2]
    assert "no stand-in was named" in cli(*attack, *stand_in[2:])[2]
    assert cli(*attack, *stand_in)[0] == 0
    assert np.load("attacked.npz")["success"].mean() > 0.5

    assert cli("fit", *model, "--detector", "softmax", "--out", "guard")[0] == 0
    assert cli(*attack, *stand_in, "--against", "guard")[0] == 0
    assert np.load("attacked.npz")["success"].any()
