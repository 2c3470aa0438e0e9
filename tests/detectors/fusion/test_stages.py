"""A backbone as witness, and the check in two stages."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import depthguard as dg
from depthguard.adaptive.defence import Defence
from depthguard.api.guard import fitted
from depthguard.models.backbones import as_input

DETECTOR = "fusion:effort=quick,signals=confidence+texture+views+witness,doubt=0.25"


class Tokens(nn.Module):
    """Random features of 14×14 patches, laid out as a vision transformer gives them. It counts its images."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(1, 24, 7, 7)
        self.seen = 0

    def forward(self, x):
        self.seen += x.shape[0]
        maps = self.patches(F.avg_pool2d(x, x.shape[2] // 28)).relu()
        whole = maps.flatten(1)[:, None]

        return torch.cat([whole, whole.square()], 1)


@pytest.fixture(scope="module")
def backbone():
    return Tokens()


@pytest.fixture(scope="module")
def guard(lenet, digits, all_digits, backbone):
    reference = (all_digits[0][:1000], all_digits[1][:1000])
    return dg.Guard(lenet, DETECTOR, witness=dg.Classifier(backbone)).fit(digits[0][:600], reference)


@pytest.fixture(scope="module")
def clean(digits):
    return digits[0][600:1400]


@pytest.fixture(scope="module")
def attacked(lenet, digits):
    made = dg.attack(lenet, digits[0][1400:1480], "pgd:eps=0.15")
    return made.x[made.success]


def pixels(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2) / 255


def test_the_head_learns_the_classes_from_the_reference_alone(guard, digits):
    parts = fitted(guard)
    group = parts.detector.signals.groups[-1]
    logits = group.head(parts.classifier.witness(as_input(pixels(digits[0][600:]), group.shape)))
    ids = parts.record.images

    assert (logits.argmax(1).numpy() == digits[1][600:]).mean() > 0.8
    assert not torch.isin(ids["reference"], torch.cat([ids["fitting"], ids["calibration"]])).any()
    assert guard.describe()["details"]["witness input"] == "56×56"  # larger inputs tell it nothing more


def test_only_images_in_doubt_reach_the_witness(guard, backbone, clean, attacked):
    def share_asked(images):
        backbone.seen = 0
        guard.check(images)
        return backbone.seen / len(images)

    assert 0.05 < share_asked(clean) < 0.3 and share_asked(attacked) > 0.9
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


def test_the_surrogates_gradient_goes_through_the_witness(guard, backbone, attacked):
    pulled = []
    hook = backbone.patches.register_full_backward_hook(
        lambda _, into, out: pulled.append(out[0].abs().sum())
    )
    excess, gradient = Defence.of(guard).score_gradient(pixels(attacked[:4]))
    hook.remove()

    assert (excess > 0).all() and sum(pulled) > 0 and gradient.flatten(1).any(1).all()


def test_the_first_stage_alone_decides_what_it_passes(guard, backbone, clean):
    defence = Defence.of(guard)
    backbone.seen = 0
    passes = (defence.first_stage.look(pixels(clean))[1] < 0).numpy()
    verdicts = guard.check(clean[passes])

    assert passes.mean() > 0.6 and backbone.seen == 0 and not verdicts.flagged.any()


def test_with_all_in_doubt_there_is_one_stage(lenet, digits):
    guard = dg.Guard(lenet, "fusion-clean:signals=confidence+views,doubt=1").fit(digits[0][:200])

    assert Defence.of(guard).first_stage is None


def test_an_export_has_both_stages(guard, clean, attacked, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    from depthguard.export.run import export_guard

    export_guard(guard, tmp_path / "guard.onnx", fpr=None, chunk=None, data=None)
    images = np.concatenate([clean[:40], attacked[:20]])
    session = runtime.InferenceSession(tmp_path / "guard.onnx")
    score, flagged = session.run(["score", "flagged"], {"images": pixels(images).numpy()})
    expected = guard.check(images)

    assert np.allclose(score, expected.score, atol=0.02) and np.array_equal(flagged, expected.flagged)


def test_an_onnx_backbone_serves_at_its_own_size_with_the_models_labels(lenet, digits, tmp_path):
    pytest.importorskip("onnxruntime")
    torch.onnx.export(Tokens().eval(), (torch.rand(1, 1, 28, 28),), tmp_path / "tokens.onnx", dynamo=True)
    witness = dg.load_classifier(tmp_path / "tokens.onnx")

    guard = dg.Guard(lenet, "fusion-clean:signals=confidence+witness", witness=witness)
    guard.fit(digits[0][:200], digits[0][200:800])
    group = fitted(guard).detector.signals.groups[-1]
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
