"""Fine-tuning a backbone to give the true label, whatever was done to the image.

Each step takes reference images: some as they are, some edited by hand, and some after the fit's own attacks
on the model. The backward pass that learns from them also gives their gradient, so an attack on the backbone
itself costs nothing to make, and a second pass learns from that (Wong et al. 2020). The features are held
near those that the frozen backbone gives the clean image (Schlarmann et al. 2024).
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, count, islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from depthguard.data.hand_edits import EDITS, edit_by_hand
from depthguard.data.imageset import ImageSet
from depthguard.detectors.fusion.groups.views import takes_mirrors
from depthguard.detectors.fusion.renders.attacks import render_attacks
from depthguard.detectors.fusion.setup import Setup
from depthguard.models.backbones import as_input
from depthguard.models.classifier import Classifier
from depthguard.models.fine_tuned import WeightChange, private_copy, weights_by_content
from depthguard.numerics.filters import random_warp
from depthguard.numerics.linear_head import LinearHead
from depthguard.numerics.rng import Rng
from depthguard.progress import track

STAGE = "Training the witness"
BATCH = 16

_STEPS = 360  # at the normal effort
_MOST_EPOCHS = 5  # likewise
_RATE = 1e-4
_HEAD_RATE = 3e-4
_WARM_UP = 0.15  # of the steps
_ANCHOR = 1.0  # the weight of the distance to the frozen features, beside the label's loss
_BUDGET = 2 / 255  # of the attack on the backbone, in L∞. It grows to this over the first third
_EDITED = 0.35  # shares of the images
_ATTACKED = 0.2
_STEPS_IN_A_LOT = 8  # whose attacks on the model are made at once


def training_steps(setup: Setup, images: ImageSet) -> int:
    return math.ceil(setup.effort * min(_STEPS, _MOST_EPOCHS * len(images) / BATCH))


def fine_tune(
    setup: Setup, images: ImageSet, anchors: Tensor, head: LinearHead, steps: int
) -> tuple[dict[str, WeightChange], LinearHead]:
    """``anchors`` are the frozen features of the ``images``, and ``head`` was fitted on those."""
    assert setup.model.witness is not None
    backbone = private_copy(setup.model.witness)

    # A transformer's embeddings stay as they are: training them cost accuracy.
    weights = weights_by_content(backbone.model)
    if sum(weight.ndim == 4 for weight in weights.values()) == 1:
        weights = {key: weight for key, weight in weights.items() if weight.ndim < 3}
    if not weights:  # as in an ONNX file
        return {}, head

    before = {key: weight.detach().clone() for key, weight in weights.items()}
    head = LinearHead(head.weight.clone().requires_grad_(), head.bias.clone().requires_grad_())
    trained = [weight.requires_grad_() for weight in weights.values()]
    optimiser = torch.optim.Adam([{"params": trained}, {"params": [head.weight, head.bias]}], fused=True)

    rng = Rng((setup.context.key, STAGE), backbone.device)
    batches = _batches(setup, images, rng)
    labels = images.y.to(backbone.device)

    for step in track(range(steps), STAGE, steps):
        x, rows = next(batches)
        budget = _BUDGET * min(3 * (step + 1) / steps, 1)

        gradient = _learn(backbone, head, x, labels[rows], anchors[rows], anchors.var(0).mean())
        attacked = (x + budget * gradient.sign()).clamp(0, 1)
        _learn(backbone, head, attacked, labels[rows], anchors[rows], anchors.var(0).mean())

        pace = min((step + 1) / (_WARM_UP * steps), (1 - step / steps) / (1 - _WARM_UP), 1)
        for group, rate in zip(optimiser.param_groups, (_RATE, _HEAD_RATE), strict=True):
            group["lr"] = pace * rate
        nn.utils.clip_grad_norm_(trained, 1)
        optimiser.step()
        optimiser.zero_grad()

    changed = [key for key in weights if not weights[key].equal(before[key])]
    changes = {key: WeightChange.between(before[key], weights[key]) for key in changed}

    return changes, LinearHead(head.weight.detach(), head.bias.detach())


def _learn(
    backbone: Classifier, head: LinearHead, x: Tensor, y: Tensor, anchors: Tensor, scale: Tensor
) -> Tensor:
    """Add to the weights' gradients, and give that of the images."""
    x = x.detach().requires_grad_()

    with backbone.in_use(), torch.enable_grad():
        features = backbone(as_input(x, backbone.preprocessing.shape))
        loss = F.cross_entropy(head(features), y) + _ANCHOR * F.mse_loss(features, anchors) / scale
        loss.backward()

    assert x.grad is not None
    return x.grad


def _batches(setup: Setup, images: ImageSet, rng: Rng) -> Iterator[tuple[Tensor, Tensor]]:
    """Changed images, with the row that each was made from. There is no end to them."""
    device = setup.model.device
    withheld = setup.context.withheld
    kinds = [kind for kind in EDITS if withheld.isdisjoint({"edits", f"edits:{kind}"})]
    mirrors = takes_mirrors(setup)

    order = chain.from_iterable(rng.sample(range(len(images)), len(images)) for _ in count())
    for lot in count():
        rows = torch.tensor(list(islice(order, _STEPS_IN_A_LOT * BATCH)))
        x = images[rows].load(device)

        n_attacked = round(_ATTACKED * len(x)) if setup.has_gradients else 0
        if n_attacked:
            numbered = replace(images[rows[:n_attacked]], sources=torch.arange(n_attacked))
            for examples in render_attacks(setup, numbered, "random", f"witness-{lot}", 4, on_files=False):
                if withheld.isdisjoint(examples.resembles):
                    x[examples.sources] = examples.x.to(device)

        for row in range(n_attacked, n_attacked + round(_EDITED * len(x)) if kinds else 0):
            x[row] = edit_by_hand(x[row], rng.choice(kinds), rng)

        for chosen in torch.tensor(rng.sample(range(len(x)), len(x))).split(BATCH):
            yield random_warp(x[chosen], rng.rand(BATCH, 5), mirrors=mirrors), rows[chosen]
