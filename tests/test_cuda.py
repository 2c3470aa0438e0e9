"""Every detector and attack on a GPU. These need no data set, and none of conftest.py's fixtures."""

import copy
import io
import os

import numpy as np
import pytest
import torch
from PIL import Image

import depthguard as dg
from depthguard.api.guard import fitted
from depthguard.attacks.registry import ATTACKS, Attack
from depthguard.detectors.registry import DETECTORS
from depthguard.models.gradients import input_gradient
from depthguard.numerics.noise import Noise, generator, image_ids
from depthguard.numerics.norms import size
from depthguard.testing import _small_problem

# With "cpu", the tests of whole workflows check themselves on a machine that has no GPU.
GPU = os.environ.get("DEPTHGUARD_TEST_DEVICE", "cuda")

pytestmark = pytest.mark.skipif(GPU == "cuda" and not torch.cuda.is_available(), reason="needs a CUDA device")

BUDGET = 16 / 255
SECOND_MODEL = """
import copy
from depthguard.testing import _small_problem

def build():
    return copy.deepcopy(_small_problem()[0])
"""


def problem(device):
    model, x, y = _small_problem()
    return dg.Classifier(copy.deepcopy(model).to(device), [0.5], [0.25]), x, y


@pytest.mark.parametrize(("home", "away"), [(GPU, "cpu"), ("cpu", GPU)], ids=["gpu to cpu", "cpu to gpu"])
@pytest.mark.parametrize("detector", DETECTORS)
def test_a_guard_gives_the_same_verdicts_on_the_other_device(detector, home, away, tmp_path):
    classifier, x, y = problem(home)
    guard = dg.Guard(classifier, detector, fpr=0.1).fit((x[:200].to(home), y[:200].to(home)))
    guard.save(tmp_path / "guard")
    moved = dg.Guard.load(tmp_path / "guard", problem(away)[0])
    here, there = guard.check(x[200:]), moved.check(x[200:].to(GPU), explain=True)

    spread = here.score.std()
    assert spread > 0 and here.flagged.mean() < 0.3
    assert np.array_equal(there.label, here.label)
    assert np.allclose(there.score, here.score, rtol=1e-3, atol=0.01 * spread)
    clear = np.abs(here.score - guard.threshold) > 0.02 * spread
    assert np.array_equal(there.flagged[clear], here.flagged[clear])
    assert np.allclose(moved.check(x[203:204]).score, here.score[3], rtol=1e-3, atol=0.01 * spread)

    on_gpu = guard if home == GPU else moved
    if fitted(on_gpu).detector.differentiable:
        with on_gpu.classifier.in_use():
            probe = x[200:208].to(GPU, copy=True).requires_grad_()
            slope = input_gradient(fitted(on_gpu).detector.score(on_gpu.classifier, probe).score, probe)
        assert slope.isfinite().all() and slope.any()


@pytest.mark.parametrize("rounded", [True, False])
@pytest.mark.parametrize("name", ATTACKS)
def test_an_attack_on_the_gpu_fools_the_model_on_the_cpu(name, rounded, tmp_path):
    options = [f"eps={BUDGET}"] if ATTACKS[name].kind == "budget" else []
    if name == "brendel-bethge":
        pytest.importorskip("foolbox")
    if name == "transfer":
        (tmp_path / "second.py").write_text(SECOND_MODEL)
        options.append(f"model={tmp_path / 'second.py'}:build")
    if name in ("square", "hopskipjump", "brendel-bethge"):
        options.append("steps=100" if name == "square" else "steps=5")
    spec = f"{name}:{','.join(options)}"
    classifier, x, y = problem(GPU)
    x, y = x[:24], y[:24]

    attacked = dg.attack(classifier, (x, y), spec, rounded=rounded)
    result = torch.from_numpy(attacked.x)
    result = result.permute(0, 3, 1, 2) / 255 if rounded else result
    assert attacked.success.mean() > 0.4
    assert np.array_equal(attacked.source, image_ids(x))
    # A minimal float attack ends on the boundary, where rounding decides.
    logits = problem("cpu")[0](result)
    margin = logits[range(len(y)), y] - logits.scatter(1, y[:, None], -torch.inf).amax(1)
    assert (margin[attacked.success] < 1e-3).all()
    if ATTACKS[name].kind == "budget":
        assert size(result - x, Attack.parse(spec).norm).max() <= BUDGET + 1e-6


def test_depths_agree_between_devices():
    points, labels = torch.randn(200, 300, generator=generator("points")), torch.arange(200) % 3
    cpu, gpu = (dg.HalfspaceMassDepth(2000).fit(points.to(d), labels).depth(points) for d in ("cpu", GPU))
    assert np.abs(cpu - gpu).max() < 2e-3


def test_keyed_noise_is_the_same_on_both_devices():
    x = _small_problem()[1][:16]
    assert torch.equal(Noise.of(x.to(GPU), 5).uniform((99,), "a").cpu(), Noise.of(x, 5).uniform((99,), "a"))


def test_the_model_stays_on_its_device_and_torch_keeps_its_settings():
    classifier, x, _ = problem(GPU)
    classifier.model.half()
    settings = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    random_state = torch.cuda.get_rng_state()
    assert dg.Guard(classifier, "hamper:halfspaces=100").fit(x[:100]).check(x[100:]).score.std() > 0
    assert {(p.device.type, p.dtype) for p in classifier.model.parameters()} == {(GPU, torch.float16)}
    assert settings == (torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32)
    assert torch.equal(torch.cuda.get_rng_state(), random_state)


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    """Folders of files that are larger than the model's input."""
    _, x, y = _small_problem()
    folder = tmp_path_factory.mktemp("photographs")
    for row, (image, label) in enumerate(
        zip(x.mul(255).byte().permute(0, 2, 3, 1).numpy(), y.tolist(), strict=True)
    ):
        path = folder / f"{'holdout' if row < 200 else 'test'}/{label}/{row}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).resize((48, 48)).save(path)

    return folder


def on_files(device):
    """The model, and its convolutions as a backbone."""
    model = copy.deepcopy(_small_problem()[0]).to(device)
    backbone = torch.nn.Sequential(
        *copy.deepcopy(model)[:2], torch.nn.Flatten(), torch.nn.Unflatten(1, (128,))
    )

    return dg.Classifier(model, 0.5, 0.25, size=12, resize="stretch"), dg.Classifier(backbone, 0.5, 0.25)


@pytest.fixture(scope="module")
def witnessed(photographs):
    classifier, witness = on_files(GPU)

    return dg.Guard(classifier, "fusion:effort=quick", fpr=0.1, witness=witness).fit(photographs / "holdout")


def test_a_witness_that_was_trained_on_files_gives_the_same_verdicts_on_the_cpu(
    witnessed, photographs, tmp_path
):
    witnessed.save(tmp_path / "guard")
    here = witnessed.check(photographs / "test")
    there = dg.Guard.load(tmp_path / "guard", *on_files("cpu")).check(photographs / "test")

    assert witnessed.describe()["details"]["witness fine-tuned"]
    assert np.allclose(there.score, here.score, rtol=1e-3, atol=0.01 * here.score.std())
    assert (there.disputed == here.disputed).mean() > 0.95 < (there.second_label == here.second_label).mean()


def test_evaluate_attacks_the_files_and_the_guard(witnessed, photographs, tmp_path):
    results = dg.evaluate(witnessed, photographs / "test", max_attacked=6, out=tmp_path)
    (figures,) = results["guards"].values()

    assert results["suite"] == "uploads" and results["model"]["device"].startswith(GPU)
    assert figures["headline"]["mean_caught"] > 0 and figures["adaptive"]["images"] > 0


def test_the_service_gives_the_librarys_verdicts(witnessed, photographs, tmp_path):
    from tests.serving.conftest import serving

    files = [path.read_bytes() for path in sorted(photographs.glob("test/*/*.png"))[:20]]
    with serving(witnessed, monitor=True, log=tmp_path) as client:
        results = client.post("/check", files=[("file", io.BytesIO(file)) for file in files]).json()[
            "results"
        ]

    assert [result["score"] for result in results] == pytest.approx(witnessed.check(files).score, abs=1e-2)
