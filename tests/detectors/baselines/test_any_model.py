"""The baselines on models and data that are unlike the papers'."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import depthguard as dg
from depthguard.api.guard import fitted
from depthguard.detectors.baselines.activations import stem_and_stages
from depthguard.detectors.registry import parse_detector
from depthguard.models.gradients import input_gradient
from depthguard.models.zoo import ZOO

BASELINES = [
    "softmax",
    "kd",
    "mc-dropout:passes=3",
    "kd-bu:passes=3",
    "lid",
    "mahalanobis:step=0.001",
    "nss",
    "jtla",
]


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 8, 2, 2)
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True) for _ in range(2))
        )
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.blocks(self.patches(x).flatten(2).mT)[:, 0])


def convolutional(channels, classes, stride=1):
    body = nn.Conv2d(channels, 6, 2, stride), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(2)
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(24, classes))


def with_dead_parts():
    """Half of the first layer is dead, and all of a side branch."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.dead, self.live = nn.Sequential(nn.Conv2d(3, 2, 1), nn.ReLU()), convolutional(3, 3)
            self.dead[0].bias.data.fill_(-100)
            self.live[0].bias.data[:3] = -100

        def forward(self, x):
            return self.live(x + self.dead(x)[:, :1])

    return Model()


MODELS = {
    "one logit, grey": (lambda: convolutional(1, 1), (1, 6, 6)),
    "1,000 classes": (lambda: convolutional(3, 1000), (3, 6, 6)),
    "dead channels": (with_dead_parts, (3, 6, 6)),
    "tokens": (Tokens, (3, 6, 6)),
    "224 px": (lambda: convolutional(3, 3, stride=4), (3, 224, 224)),
}


@pytest.mark.filterwarnings("ignore::depthguard.DepthguardWarning")
@pytest.mark.parametrize("model", MODELS)
def test_every_baseline_fits_and_scores(model, tmp_path):
    build, shape = MODELS[model]
    classifier, x = dg.Classifier(build()), torch.rand(28, *shape) * torch.rand(28, shape[0], 1, 1)
    attacked = (x[:8] + 0.02 * torch.randn(8, *shape)).clamp(0, 1)
    fresh = torch.cat([x[24:], torch.zeros(1, *shape), x[:1]])
    for spec in BASELINES:
        guard = dg.Guard(classifier, spec, fpr=0.25).fit(x[:24], adversarial=attacked)
        scores = guard.check(fresh).score
        assert np.abs(scores).max() < 1e30, spec
        probe = fresh.clone().requires_grad_()
        assert (
            input_gradient(fitted(guard).detector.score(classifier, probe).score, probe).isfinite().all()
        ), spec


@pytest.mark.parametrize("spec", BASELINES)
def test_every_baseline_finds_fgsm_and_can_be_led_downhill(context, queries, spec):
    kind, options = parse_detector(spec)
    detector, classifier = kind.fit(context, **options), context.classifier
    attacked = dg.attack(classifier, queries, "fgsm:eps=0.15")
    x = torch.from_numpy(attacked.x[attacked.success]).permute(0, 3, 1, 2).div(255).requires_grad_()
    clean, before = detector.score(classifier, queries).score, detector.score(classifier, x).score
    both = torch.cat([clean, before.detach()])
    assert roc_auc_score(torch.arange(len(both)) >= len(clean), both) > 0.6
    # NSS reads the signs of a flat background's ripples, which any longer step would scramble.
    step = (1e-5 if spec == "nss" else 0.01) * input_gradient(before, x).sign()
    assert (detector.score(classifier, x.detach() - step).score < before).float().mean() > 0.6


def test_a_resnet_is_read_at_its_stem_and_stages():
    layers = dg.Classifier(ZOO["resnet20"].build({})).profile((3, 32, 32)).layers
    assert [layer.name for layer in stem_and_stages(layers)] == ["bn1", "layer1.2", "layer2.2", "pool"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("kd:layer=hidden", "unknown layer 'hidden'"),
        ("mc-dropout:rate=1", "below 1"),
        ("mc-dropout:passes=1", "from 2"),
        ("lid:k=200,bank=100", "lower k"),
        ("jtla:k=100", "lower k"),
    ],
)
def test_bad_options_are_refused(lenet, digits, spec, message):
    with pytest.raises(dg.DepthguardError, match=message):
        dg.Guard(lenet, spec).fit(digits[0][:60])
