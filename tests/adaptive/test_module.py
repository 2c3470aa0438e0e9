"""The module's verdicts are `check`'s, and its gradients reach the images alone."""

import copy
import gc
import runpy
import weakref
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import depthguard as dg
from depthguard.api.guard import fitted, guard_of
from depthguard.attacks.problem import margin

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "guard/make_stored.py"))
FILES = sorted(SCRIPT["STORED"].glob("v2/*.safetensors"))
REJECTED = 3

pytestmark = pytest.mark.filterwarnings("ignore:the model predicts class 0")


def stored(name):
    _, images = SCRIPT["stored_problem"]()
    guard = SCRIPT["stored_guard"](SCRIPT["STORED"] / f"v2/{name}.safetensors")
    return guard, images.permute(0, 3, 1, 2) / 255


def expected(guard, x, **options):
    verdicts = guard.check(x, **options)
    return torch.from_numpy(np.where(verdicts.flagged, len(guard.thresholds), verdicts.label))


def gradient(module, x, loss):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(loss(module(x)).sum(), x)[0].flatten(1)


def with_detector(guard, detector, calibration):
    record = replace(fitted(guard).record, calibration=calibration)
    return guard_of(replace(fitted(guard), record=record, detector=detector))


@pytest.mark.parametrize("name", [path.stem for path in FILES])
def test_every_detector_rejects_what_check_flags_and_has_a_gradient(name):
    guard, x = stored(name)
    module = dg.as_module(guard, fpr=0.3)
    wanted = expected(guard, x, fpr=0.3)
    assert 0 < (wanted == REJECTED).sum() < len(x)

    with torch.inference_mode():
        assert torch.equal(module(x.clone()).argmax(1), wanted)

    logits = module(x.requires_grad_())
    assert torch.equal(logits.argmax(1), wanted)
    torch.testing.assert_close(logits[:, :-1], guard.classifier(x))

    (of_score,) = torch.autograd.grad(margin(logits, torch.full_like(wanted, REJECTED)).sum(), x)
    assert of_score.isfinite().all() and of_score.flatten(1).any(1).float().mean() > 0.7


@pytest.mark.parametrize("name", ["kd-per-class", "fusion"])
def test_with_labels_an_error_is_an_evasion(name):
    guard, x = stored(name)
    verdict = expected(guard, x)

    for labels in (0, np.int64(1), torch.arange(len(x)) % 3):
        logits = dg.as_module(guard, labels=labels)(x)
        assert logits.shape == (len(x), 3)
        assert torch.equal(
            logits.argmax(1), torch.where(verdict == REJECTED, torch.as_tensor(labels), verdict)
        )


def test_the_verdicts_agree_on_both_sides_of_the_threshold_to_the_last_digit():
    guard, x = stored("fusion")
    module = dg.as_module(guard)
    flagged = expected(guard, x) == REJECTED
    passing, failing = x[~flagged][:4], x[flagged][:4]

    for _ in range(25):
        middle = (passing + failing) / 2
        verdict = expected(guard, middle)
        assert torch.equal(module(middle.clone().requires_grad_()).argmax(1), verdict)

        is_flagged = (verdict == REJECTED).view(-1, 1, 1, 1)
        passing = torch.where(is_flagged, passing, middle)
        failing = torch.where(is_flagged, middle, failing)


def test_the_gradients_are_those_of_a_linear_model_and_score(flatland):
    guard = flatland.guard()
    wrong = flatland.x - 0.06 * flatland.lead.view(1, 16, 16)
    assert (expected(guard, wrong) == 2).all() and (guard.check(wrong).label == 1).all()

    def points_along(found, direction):
        return F.cosine_similarity(found, direction[None]).min() > 0.999

    module = dg.as_module(guard)
    assert points_along(gradient(module, wrong, lambda z: z[:, 0] - z[:, 1]), flatland.lead)
    assert points_along(gradient(module, wrong, lambda z: z[:, 2] - z[:, 1]), flatland.weight)

    # Untargeted: the margin while the label is right, and the score once it is well wrong.
    module = dg.as_module(guard, labels=0)
    assert points_along(gradient(module, flatland.x, lambda z: z[:, 0] - z[:, 1]), flatland.lead)
    assert points_along(gradient(module, wrong, lambda z: z[:, 0] - z[:, 1]), flatland.weight)


def test_the_gradient_goes_through_a_witness():
    guard, x = stored("softmax")
    second = copy.deepcopy(guard.classifier.model)
    second[3].weight.data *= 1.5
    witness = dg.Classifier(second, 0.5, 0.25)

    @dataclass
    class Dissent(dg.Detector):
        def score(self, classifier, x):
            return dg.Scored(classifier(x), classifier.witness(x)[:, 0])

    scores = witness(x)[:, 0].sort().values
    parts = fitted(with_detector(guard, Dissent(), scores))
    guard = guard_of(replace(parts, classifier=parts.classifier.replace(witness=witness)))
    module = dg.as_module(guard, fpr=0.5)

    assert torch.equal(module(x).argmax(1), expected(guard, x, fpr=0.5))
    found = gradient(module, x, lambda z: z[:, -1] - z[:, :-1].amax(1))
    assert F.cosine_similarity(found, gradient(witness, x, lambda z: z[:, 0])).min() > 0.999

    module(x.requires_grad_()).sum().backward()
    assert all(weight.grad is None for weight in second.parameters())


def test_the_model_is_left_as_it_was_found():
    guard, x = stored("fusion-clean")
    model = guard.classifier.model.train()
    state = copy.deepcopy(model.state_dict())
    module = dg.as_module(guard)
    before = module(x)
    assert not module.training and not before.requires_grad

    module.train().to(torch.float16).to("meta").requires_grad_(False)
    logits = module(x.double().requires_grad_())
    logits.sum().backward()
    module.eval()

    torch.testing.assert_close(logits, before)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(part.training for part in model.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())


def test_a_kept_graph_gives_each_class_its_gradient_and_calls_the_images_hook_once_for_each():
    guard, x = stored("fusion-clean")  # which takes gradients of its own
    module = dg.as_module(guard)
    separately = [gradient(module, x, lambda z, label=label: z[:, label]) for label in range(4)]

    hooked = []
    x.requires_grad_().register_hook(lambda found: hooked.append(found.flatten(1)))
    logits = module(x)
    for label in range(4):
        logits[:, label].sum().backward(retain_graph=True)

    torch.testing.assert_close(hooked, separately)
    with torch.no_grad():
        assert not module(x).requires_grad


def test_a_backward_pass_frees_the_models_activations():
    guard, x = stored("softmax")
    module = dg.as_module(guard)
    module(x)

    activations = []
    layer = guard.classifier.model[0][0]  # whose output the next layer keeps for its gradient
    layer.register_forward_hook(lambda _, __, output: activations.append(weakref.ref(output)))
    logits = module(x.requires_grad_())
    assert activations[0]() is not None

    logits.sum().backward()
    gc.collect()
    assert activations[0]() is None


def test_any_number_of_images_makes_a_batch():
    guard, x = stored("kd-per-class")
    many = x.repeat(guard.classifier.profile(x.shape[1:]).batch_size // len(x) + 1, 1, 1, 1)
    labels = torch.arange(len(many)) % 3
    verdict = expected(guard, many)

    found = dg.as_module(guard, labels=labels)(many).argmax(1)
    assert torch.equal(found, torch.where(verdict == REJECTED, labels, verdict))
    assert dg.as_module(guard)(x[:0]).shape == (0, 4)


def test_rounding_judges_the_saved_image_and_passes_the_gradient():
    guard, x = stored("fusion")
    near = x + (torch.rand_like(x) - 0.5) * 0.9 / 255
    rounding, plain = dg.as_module(guard, rounded=True), dg.as_module(guard)

    assert torch.equal(rounding(near), plain(x)) and not torch.equal(plain(near), plain(x))
    assert torch.equal(gradient(rounding, near, lambda z: z[:, -1]), gradient(plain, x, lambda z: z[:, -1]))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("broken", ["image", "logits", "score"])
def test_what_is_not_finite_is_judged_as_check_does_and_spoils_no_other_row(flatland, broken, value):
    first = (torch.arange(4) == 0).float()

    @dataclass
    class Fragile(dg.Detector):
        def score(self, classifier, x):
            logits = classifier(x)
            score = -logits[:, 0].abs()
            if broken == "logits":
                logits = logits + torch.where(first > 0, value, 0)[:, None]
            if broken == "score":
                score = score * torch.where(first > 0, value, 1)
            return dg.Scored(logits, score)

    guard = with_detector(flatland.guard(), Fragile(), torch.linspace(1, 2, 40))
    x = flatland.x[:4].clone()
    wanted = expected(guard, x)
    if broken == "image":
        x[0, 0, 0, 0] = value
        wanted[0] = 2

    for labels, verdict in ((None, wanted), (1, wanted.clamp_max(1))):
        module = dg.as_module(guard, labels=labels)
        found = gradient(module, x, lambda z: F.cross_entropy(z, flatland.y[:4]))
        assert module(x).isfinite().all() and torch.equal(module(x).argmax(1), verdict)
        assert found.isfinite().all() and found[1:].any(1).all()


def test_a_detector_without_a_gradient_is_warned_of_and_gives_none(flatland):
    with pytest.warns(dg.DepthguardWarning, match="such as Square"):
        module = dg.as_module(flatland.guard(differentiable=False))

    assert not gradient(module, flatland.x, lambda z: z[:, 2] - z[:, 0]).any()


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({}, lambda x: x.numpy(), "got a ndarray: give a float tensor of N×1×16×16"),
        ({}, lambda x: x.byte(), "torch.uint8 images"),
        ({}, lambda x: x[0], "shape 1×16×16"),
        ({}, lambda x: x * 255, "turn off the library's preprocessing"),
        ({"fpr": 1e-6}, None, "too few calibration images"),
        ({"labels": 2}, None, "one class from 0 to 1"),
        ({"labels": "cat"}, None, "cannot read a str as labels"),
        ({"labels": torch.eye(2)}, None, r"of shape \(2, 2\)"),
        ({"labels": [0, 1]}, lambda x: x, "2 labels for a batch of 40.*one class at a time"),
    ],
)
def test_bad_input_is_named(flatland, options, change, message):
    with pytest.raises(dg.DepthguardError, match=message):
        dg.as_module(flatland.guard(), **options)(change(flatland.x))


def test_it_takes_a_fitted_guard(flatland):
    with pytest.raises(dg.DepthguardError, match="got a Classifier"):
        dg.as_module(flatland.classifier)
    with pytest.raises(dg.DepthguardError, match="not fitted"):
        dg.as_module(dg.Guard(flatland.classifier))


@pytest.mark.parametrize("disputed", [False, True])
def test_a_dispute_is_a_rejection_only_on_request(lenet, digits, disputed):
    guard = dg.Guard(lenet, "softmax").fit((digits[0][:600], digits[1][:600]))
    x = torch.from_numpy(digits[0][600:]).permute(0, 3, 1, 2) / 255
    verdicts = guard.check(x)
    assert (verdicts.disputed & ~verdicts.flagged).any()

    rejected = dg.as_module(guard, disputed=disputed)(x).argmax(1) == 10

    assert rejected.tolist() == (verdicts.flagged | (disputed & verdicts.disputed)).tolist()
