"""A backbone as witness, its training, and the check in two stages."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import depthguard as dg
from depthguard.adaptive.defence import Defence
from depthguard.api.guard import fitted
from depthguard.attacks.problem import margin
from depthguard.models.backbones import as_input

DETECTOR = "fusion:effort=quick,signals=confidence+texture+views+witness,doubt=0.25"


class Tokens(nn.Module):
    """Random features of patches, laid out as a vision transformer gives them."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(1, 12, 7, 7)
        self.mixing = nn.Linear(192, 128)

    def forward(self, x):
        maps = self.patches(as_input(x, (1, 28, 28))).relu()
        whole = self.mixing(maps.flatten(1))[:, None]

        return torch.cat([whole, whole.square()], 1)


@pytest.fixture(scope="module")
def backbone():
    return Tokens()


@pytest.fixture(scope="module")
def guard(lenet, digits, all_digits, backbone):
    reference = (all_digits[0][:1000], all_digits[1][:1000])
    return dg.Guard(lenet, DETECTOR, witness=dg.Classifier(backbone)).fit(
        (digits[0][:600], digits[1][:600]), reference
    )


@pytest.fixture(scope="module")
def clean(digits):
    return digits[0][600:1400]


@pytest.fixture(scope="module")
def attacked(lenet, digits):
    made = dg.attack(lenet, digits[0][1400:1480], "pgd:eps=0.15")
    return made.x[made.success]


def pixels(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 255


def witness_of(guard):
    """As the guard trained it."""
    parts = fitted(guard)
    (group,) = (group for group in parts.detector.signals.groups if group.name == "witness")

    return lambda x: group.head(group.tuned(parts.classifier.witness)(as_input(x, group.shape)))


def test_the_witness_learns_the_classes_from_the_reference_alone(guard, digits):
    ids = fitted(guard).record.images

    assert (witness_of(guard)(pixels(digits[0][600:])).argmax(1).numpy() == digits[1][600:]).mean() > 0.8
    assert not torch.isin(ids["reference"], torch.cat([ids["fitting"], ids["calibration"]])).any()
    assert guard.describe()["details"]["witness input"] == "98×98"


def test_each_step_of_training_sees_the_weights_of_the_last(lenet):
    """Within a hold on the model, torch would keep its first casts to bfloat16."""
    layer = nn.Linear(4, 2, bias=False)
    classifier = dg.Classifier(nn.Sequential(nn.Flatten(), layer))
    coarse = classifier.replace(backend=replace(classifier.backend, in_bfloat16=True))
    x = torch.ones(1, 1, 2, 2, requires_grad=True)

    with coarse.in_use():
        coarse(x)
        nn.init.ones_(layer.weight)
        assert coarse(x).tolist() == [[4, 4]]


@pytest.fixture
def passes(lenet):
    """The size of each batch that the model gets."""
    sizes = []
    with lenet.model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))):
        yield sizes


def test_only_images_in_doubt_reach_the_views(guard, passes, clean, attacked):
    def share_asked(images):
        passes.clear()
        guard.check(images)
        return sum(passes) / len(images) - 1

    assert 0.05 < share_asked(clean) < 0.35 and share_asked(attacked) > 0.9
    assert 0.02 < guard.check(clean).flagged.mean() < 0.09 and guard.check(attacked).flagged.mean() > 0.9


def test_a_score_depends_on_neither_its_batch_nor_the_stages_that_ran(guard, clean, attacked):
    images = np.concatenate([clean[:30], attacked[:10]])
    scores = guard.check(images).score

    assert np.allclose([guard.check(image[None]).score[0] for image in images], scores, atol=2e-3)
    assert np.allclose(guard.check(images, explain=True).score, scores, atol=2e-3)  # it runs every stage


def test_it_keeps_its_verdicts_through_a_save(guard, lenet, backbone, clean, tmp_path):
    guard.save(tmp_path / "guard")
    loaded = dg.Guard.load(tmp_path / "guard", lenet, dg.Classifier(backbone))

    assert np.array_equal(loaded.check(clean).score, guard.check(clean).score)


def test_the_hardest_test_is_the_trained_witnesss_margin(guard, lenet, attacked):
    x = pixels(attacked[:4]).requires_grad_()
    (expected,) = torch.autograd.grad(-margin(witness_of(guard)(x), lenet(x).argmax(1)).sum(), x)
    _, gradient = Defence.of(guard).parts[-1].score_gradient(x)

    assert F.cosine_similarity(gradient.flatten(1), expected.flatten(1)).min() > 0.999


def test_the_first_stage_alone_decides_what_it_passes(guard, passes, clean):
    is_passed = (Defence.of(guard).parts[0].look(pixels(clean))[1] < 0).numpy()
    passes.clear()
    verdicts = guard.check(clean[is_passed])

    assert is_passed.mean() > 0.6 and sum(passes) == is_passed.sum() and not verdicts.flagged.any()


def test_with_all_in_doubt_there_is_one_stage(lenet, digits):
    guard = dg.Guard(lenet, "fusion-clean:signals=confidence+views,doubt=1").fit(digits[0][:200])

    assert fitted(guard).detector.first_stage() is None


def test_an_export_has_both_stages(guard, clean, attacked, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    from depthguard.export.run import export_guard

    export_guard(guard, tmp_path / "guard.onnx", fpr=None, chunk=None, data=None)
    images = np.concatenate([clean[:40], attacked[:20]])
    session = runtime.InferenceSession(tmp_path / "guard.onnx")
    score, *verdicts = session.run(
        ["score", "flagged", "disputed", "second_label"], {"images": pixels(images).numpy()}
    )
    expected = guard.check(images)

    assert np.allclose(score, expected.score, atol=0.02)
    assert np.array_equal(verdicts, [expected.flagged, expected.disputed, expected.second_label])


def test_an_onnx_backbone_serves_at_its_own_size_with_the_models_labels(lenet, digits, tmp_path):
    pytest.importorskip("onnxruntime")
    torch.onnx.export(Tokens().eval(), (torch.rand(1, 1, 28, 28),), tmp_path / "tokens.onnx", dynamo=True)
    witness = dg.load_classifier(tmp_path / "tokens.onnx")

    guard = dg.Guard(lenet, "fusion-clean:signals=confidence+witness", witness=witness)
    guard.fit(digits[0][:200], digits[0][200:800])
    group = fitted(guard).detector.signals.groups[-1]
    assert not group.changes
    x = pixels(digits[0][800:900])

    assert group.shape == (1, 28, 28)
    assert (
        group.head(fitted(guard).classifier.witness(x)).argmax(1) == lenet(x).argmax(1)
    ).float().mean() > 0.7


@pytest.mark.parametrize("side", [16, 56])
def test_a_backbones_input_is_torchs_own_resize(side):
    x = torch.rand(2, 3, 32, 24)
    expected = F.interpolate(x, (side, side), mode="bicubic", antialias=True).clamp(0, 1)

    assert torch.allclose(as_input(x, (3, side, side)), expected, atol=1e-5)
