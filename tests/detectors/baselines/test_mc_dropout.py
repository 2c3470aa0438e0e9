import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import depthguard as dg
from depthguard.detectors.baselines.dropout import Thinning
from depthguard.detectors.baselines.mc_dropout import McDropout
from depthguard.models.gradients import input_gradient


@pytest.mark.parametrize("dropout", [nn.Dropout(0.3), nn.Dropout2d(0.3)])
def test_the_models_own_dropout_gives_the_variance_that_torchs_does(context, queries, dropout):
    model = nn.Sequential(
        nn.Conv2d(1, 16, 7, 7), nn.BatchNorm2d(16), dropout, nn.Flatten(), nn.Linear(256, 10)
    )
    context, x = replace(context, classifier=dg.Classifier(model)), queries[:3]
    detector = McDropout.fit(context, passes=1000)
    ours = detector.score(context.classifier, x).score
    model.eval()
    dropout.train()
    with torch.no_grad():
        expected = model(x.repeat(3000, 1, 1, 1)).softmax(1).view(3000, 3, 10).var(0).mean(1)
    np.testing.assert_allclose(ours, expected, rtol=0.1)
    assert detector.describe() == {"dropout": "the model's own", "rates": {"2": 0.3}, "passes": 1000}


def test_added_dropout_is_declared_and_its_gradient_is_exact(context, queries):
    detector, classifier = (
        McDropout.fit(context, passes=6, layers=("hidden1",), rate=0.25),
        context.classifier,
    )
    assert "added" in detector.describe()["dropout"]
    model, x = classifier.model, queries.clone().requires_grad_()
    hidden = model.hidden1(model.block2(model.block1(x)))
    masks = torch.stack([detector.thinning.mask("hidden1", 1, (128,), p, x.device) for p in range(6)])
    assert 0.7 < masks.float().mean() < 0.8
    expected = (
        model.linear(model.hidden2(hidden * masks[:, None] / 0.75)).softmax(2).var(0, correction=0).mean(1)
    )
    ours = detector.score(classifier, x).score
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(input_gradient(ours, x), input_gradient(expected, x), atol=1e-6, rtol=1e-3)


def test_the_chosen_rate_keeps_most_labels(context, queries):
    thinning = McDropout.fit(context).thinning
    kept = thinning(context.classifier, queries, range(10, 30)).argmax(2) == context.classifier(
        queries
    ).argmax(1)
    assert 0.8 < kept.float().mean() < 1


class Pair(nn.Module):
    def forward(self, x):
        return {"first": (x + 0, None)}


class Reuses(nn.Module):
    def __init__(self, meanwhile=lambda: None):
        super().__init__()
        self.part, self.meanwhile = Pair(), meanwhile

    def forward(self, x):
        self.meanwhile()
        return self.part(x.flatten(1))["first"][0] - self.part(x.flatten(1))["first"][0]


def test_a_reused_layer_with_a_nested_output_gets_two_masks():
    logits = Thinning({"part": 0.5}, 0)(dg.Classifier(Reuses()), torch.ones(1, 1, 8, 8), range(1))
    assert logits.unique().tolist() == [-2, 0, 2]


def test_other_threads_get_no_dropout():
    seen = []

    def meanwhile():
        other = threading.Thread(target=lambda: seen.append(model.part(torch.ones(1, 64))["first"][0]))
        other.start()
        other.join()

    model = Reuses(meanwhile)
    Thinning({"part": 0.5}, 0)(dg.Classifier(model), torch.ones(1, 1, 8, 8), range(1))
    assert torch.cat(seen).unique().tolist() == [1]
