"""The many ways in which a module can be written, wrapped and called."""

import copy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import depthguard as dg
from depthguard.models import layers
from depthguard.models.gradients import input_gradient

HAMPER = "hamper:halfspaces=64"
FUSION = "fusion:effort=quick"


class Net(nn.Module):
    """Overwrites its activations, reuses its ReLU, and has a layer that never runs."""

    def __init__(self, outputs=3, wrap=lambda logits, features: logits):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
        self.inner, self.unused = nn.Conv2d(4, 4, 1), nn.Linear(2, 2)
        self.head = nn.Linear(144, outputs)
        self.wrap = wrap

    def forward(self, x):
        x -= 0.5
        x = self.relu(self.norm(self.conv(x)))
        out = self.inner(x)
        out += x
        out = self.relu(out)
        return self.wrap(self.head(out.view(len(x), -1)), out)


class Tokens(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        self.embed, self.batch_first = nn.Conv2d(3, 8, 4, 4), batch_first
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        tokens = self.embed(x - 0.5).flatten(2).transpose(1, 2)
        if self.batch_first:
            return self.head(self.encoder(tokens)[:, 0])
        return self.head(self.encoder(tokens.transpose(0, 1))[0])


def make(kind=Net, *arguments, **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return kind(*arguments, **options).eval()


@pytest.fixture(scope="module")
def x():
    return torch.randint(256, (80, 3, 8, 8), generator=torch.Generator().manual_seed(0)) / 255


def scores(model, x, detector=HAMPER):
    return dg.Guard(dg.Classifier(model), detector).fit(x[:64]).check(x[64:]).score


def left_out(model, x):
    return str(dg.Guard(dg.Classifier(model), FUSION).fit(x).describe()["details"]["left out"])


@pytest.fixture(scope="module")
def plain(x):
    return scores(make(), x)


def test_activations_are_read_before_they_are_overwritten(x):
    model, before = make(), x.clone()
    _, found = dg.Classifier(model).run(x, dict.fromkeys(["norm", "inner", "relu"], torch.clone))
    with torch.no_grad():
        norm = model.norm(model.conv(x - 0.5))
        inner = model.inner(norm.relu())
    assert torch.equal(x, before)
    assert torch.allclose(found["norm"], norm, atol=1e-6) and (norm < 0).any()
    assert torch.allclose(found["inner"], inner, atol=1e-6)
    assert torch.allclose(found["relu"], (inner + norm.relu()).relu(), atol=1e-6)


def test_a_layer_that_never_runs_is_refused(x):
    with pytest.raises(dg.DepthguardError, match="'unused', or one that never runs"):
        scores(make(), x, "hamper:layers=unused")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda logits, features: (logits, features),
        lambda logits, features: [features, logits],
        lambda logits, features: {"embedding": features.flatten(1), "logits": logits},
        lambda logits, features: {"maps": features, "out": logits},
        lambda logits, features: SimpleNamespace(logits=logits, hidden=features),
        lambda logits, features: logits[:, :, None, None],
        lambda logits, features: logits.squeeze(),
    ],
)
def test_logits_are_found_in_any_output(wrap, x, plain):
    assert np.array_equal(scores(make(wrap=wrap), x), plain)


@pytest.mark.parametrize(
    ("outputs", "wrap", "cause"),
    [
        (3, lambda logits, _: logits.softmax(1), "probabilities"),
        (1, lambda logits, _: logits.sigmoid(), "probabilities"),
        (3, lambda logits, _: logits.argmax(1), "no float tensor"),
        (3, lambda _, features: features, r"shape \(4, 4, 6, 6\)"),
        (3, lambda logits, _: logits.mean(), r"shape \(\)"),
    ],
)
def test_what_is_not_logits_is_refused(outputs, wrap, cause, x):
    with pytest.raises(dg.DepthguardError, match=cause):
        dg.Classifier(make(Net, outputs, wrap))(x)


@pytest.mark.parametrize("wrap", [lambda logit, _: logit, lambda logit, _: logit.squeeze()])
def test_a_single_logit_is_two_classes(wrap, x):
    model = make(Net, 1, wrap)
    with torch.no_grad():
        model.head.bias -= model(x.clone()).mean()
        logit = model(x.clone()).flatten()
    classifier = dg.Classifier(model)
    assert torch.allclose(classifier(x).softmax(1)[:, 1], logit.sigmoid(), atol=1e-6)
    guard = dg.Guard(classifier, HAMPER).fit(x)
    assert guard.check(x).label.tolist() == (logit > 0).long().tolist()
    assert guard.check(x[:1]).score == pytest.approx(guard.check(x).score[0], abs=1e-2)


@pytest.mark.parametrize("batch_first", [True, False])
def test_token_sequences(batch_first, x):
    model = make(Tokens, batch_first)
    found = dg.Classifier(model).profile((3, 8, 8)).layers
    assert not any("out_proj" in layer.name for layer in found)
    assert ((4, 8) in {layer.shape for layer in layers.blocks(found)}) == batch_first
    assert scores(model, x).std() > 0


def test_channels_come_first_in_every_layout():
    for shape in [(2, 5, 3, 3), (2, 9, 5), (2, 3, 3, 5)]:
        assert layers.channels_first(torch.empty(shape)).shape == (2, 5, 9)
    assert layers.channels_first(torch.empty(2, 5)).shape == (2, 5, 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions(dtype, x):
    model = make().to(dtype)
    logits = dg.Classifier(model)(x)
    assert logits.dtype == torch.float32
    assert torch.allclose(logits, dg.Classifier(make())(x), atol=0.02)
    assert scores(model, x).std() > 0
    assert model.conv.weight.dtype == dtype


def test_data_parallel(x, plain):
    assert np.array_equal(scores(nn.DataParallel(make()).cpu(), x), plain)


def test_a_compiled_wrapper(x, plain):
    assert np.array_equal(scores(torch.compile(make(), backend="eager"), x), plain)


@pytest.mark.parametrize("in_place", [True, False])
def test_compiled_parts_that_have_already_run(in_place, x):
    def build():
        return make(lambda: nn.Sequential(Net(5), nn.Linear(5, 3)))

    model = build()
    if in_place:
        model.compile(backend="eager")
    else:
        model[0] = torch.compile(model[0], backend="eager")
    with torch.no_grad():
        model(x[:4].clone())
    assert np.array_equal(scores(model, x), scores(build(), x))


@pytest.mark.parametrize("detector", [HAMPER, "attackdist:steps=3"])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_does_not_matter(context, detector, x):
    model = make()
    with context():
        mode = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
        inside = scores(model, x.clone(), detector)
        assert mode == (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.is_autocast_enabled("cpu"),
        )
    assert np.array_equal(inside, scores(model, x, detector))


@pytest.mark.parametrize("detector", [HAMPER, "attackdist:steps=3"])
def test_threads_share_a_guard_while_the_owner_uses_the_model(detector, x):
    model = make()
    guard = dg.Guard(dg.Classifier(model), detector).fit(x[:64])
    expected = [guard.check(part).score for part in x.split(5)]
    with ThreadPoolExecutor(6) as pool:
        owner = pool.submit(lambda: [model(x[:7].clone()) for _ in range(200)])
        found = list(pool.map(lambda part: guard.check(part).score, x.split(5) * 3))
    assert all(map(np.array_equal, found, expected * 3))
    assert all(torch.equal(logits, owner.result()[0]) for logits in owner.result())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("form", ["traced", "frozen", "exported"])
def test_without_layers_the_error_names_a_detector_that_works(form, x):
    model = make(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)))
    if form == "exported":
        opaque = torch.export.export(model, (x[:2],), dynamic_shapes=[{0: torch.export.Dim.AUTO}]).module()
    else:
        opaque = torch.jit.trace(model, x[:2])
        opaque = torch.jit.freeze(opaque) if form == "frozen" else opaque
    with pytest.raises(dg.DepthguardError, match=r"layers cannot be read.*attackdist"):
        scores(opaque, x)
    assert np.allclose(scores(opaque, x, "attackdist"), scores(model, x, "attackdist"), rtol=1e-2)
    assert "layers cannot" in left_out(opaque, x)


@pytest.mark.parametrize(
    "wrap", [lambda logits, _: logits.detach(), lambda logits, _: torch.from_numpy(logits.numpy())]
)
def test_without_gradients_the_error_names_a_detector_that_works(wrap, x):
    model = make(wrap=wrap)
    with pytest.raises(dg.DepthguardError, match=r"no gradients.*hamper with --adversarial"):
        scores(model, x)
    attacked = dg.attack(dg.Classifier(make()), x, "fgsm")
    assert dg.Guard(dg.Classifier(model), HAMPER).fit(x, adversarial=attacked).check(x).score.std() > 0
    assert "no gradients" in left_out(model, x)


@pytest.mark.parametrize(
    "build", [lambda: make(Net, 1), lambda: make(Tokens), lambda: make(Tokens, False), lambda: make().half()]
)
def test_the_default_detector_fits_unusual_models(build, x):
    assert 0 < scores(build(), x, FUSION).std() < 1e6


def test_weights_made_under_inference_mode(x):
    with torch.inference_mode():
        model = make()
    with pytest.raises(dg.DepthguardError, match="no gradients"):
        scores(model, x)


def test_the_gradient_is_that_of_the_normalised_model(x):
    model = make()
    twin, probe = copy.deepcopy(model), x.clone().requires_grad_()
    slope = input_gradient(dg.Classifier(model, [0.1, 0.2, 0.3], 0.5)(probe)[:, 0], probe)
    twin((probe - torch.tensor([0.1, 0.2, 0.3])[:, None, None]) / 0.5)[:, 0].sum().backward()
    assert torch.allclose(slope, probe.grad, atol=1e-6)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mean": 0.5}, "give both"),
        ({"mean": [124, 116, 104], "std": [58, 57, 57]}, "divide mean and std by 255"),
        ({"mean": 0.5, "std": 0}, "positive"),
        ({"mean": "grey", "std": 1}, "give numbers"),
        ({"mean": [0.5, 0.5], "std": 1}, "mean has 2 values"),
        ({"size": 0}, "size=0"),
        ({"size": (8, 8, 3)}, "height, width"),
        ({"classes": ["cat", "dog"]}, "2 class names for 3 outputs"),
    ],
)
def test_bad_options(options, cause, x):
    with pytest.raises(dg.DepthguardError, match=cause):
        dg.Classifier(make(), **options)(x)


class Pooled(nn.Module):
    """With ``shared``, one pooling module follows both convolutions, as first networks often have it."""

    def __init__(self, shared):
        super().__init__()
        self.first = nn.Conv2d(3, 4, 3, padding=1)
        self.second = nn.Conv2d(4, 6, 3, padding=1)
        self.pool = nn.MaxPool2d(2)
        self.head = nn.Linear(24, 3)
        self.shared = shared

    def forward(self, x):
        x = self.first(x - 0.5).relu()
        x = self.pool(x) if self.shared else nn.functional.max_pool2d(x, 2)
        return self.head(self.pool(self.second(x).relu()).flatten(1))


@pytest.mark.parametrize("detector", [HAMPER, "mahalanobis:layers=pool", "lid", "jtla", "kd:layer=pool"])
def test_a_module_that_runs_at_two_sizes_gives_its_last_output(detector, x):
    assert np.array_equal(scores(make(Pooled, True), x, detector), scores(make(Pooled, False), x, detector))
