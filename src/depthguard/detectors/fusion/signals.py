"""All of fusion's signals for a batch, in named groups, from as few passes as they need."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from depthguard.attacks.problem import margin
from depthguard.detectors.fusion.groups.backbone import Backbone
from depthguard.detectors.fusion.groups.base import Observation, SignalGroup
from depthguard.detectors.fusion.groups.confidence import Confidence
from depthguard.detectors.fusion.groups.counter import Counter
from depthguard.detectors.fusion.groups.depth import Depth
from depthguard.detectors.fusion.groups.pixels import Pixels
from depthguard.detectors.fusion.groups.texture import Texture
from depthguard.detectors.fusion.groups.tones import Tones
from depthguard.detectors.fusion.groups.views import Views
from depthguard.detectors.fusion.groups.witness import Witness
from depthguard.detectors.fusion.patches import PatchBasis
from depthguard.models.gradients import input_gradient
from depthguard.models.guarded import GuardedModel
from depthguard.models.layers import Tap

# The views come last, as only they may stand behind a gate.
_KINDS: tuple[type[SignalGroup], ...] = (Confidence, Depth, Texture, Tones, Counter, Pixels, Witness, Views)
GROUPS = {kind.name: kind for kind in _KINDS}


def groups_for(classifier: GuardedModel) -> dict[str, type[SignalGroup]]:
    """By name, in their fixed order."""
    has_backbone = classifier.witness is not None and classifier.witness.outputs.features

    return GROUPS | {Backbone.name: Backbone} if has_backbone else GROUPS


@dataclass
class Signals:
    basis: PatchBasis
    groups: list[SignalGroup]

    def __call__(self, classifier: GuardedModel, x: Tensor) -> dict[str, Tensor]:
        return measure(self.groups, self.observe(classifier, x))

    def observe(self, classifier: GuardedModel, x: Tensor) -> Observation:
        surrogate = x.requires_grad
        needs_gradient = any(group.needs_gradient for group in self.groups)
        leaf = x.detach().requires_grad_() if needs_gradient and not surrogate else x

        taps = {}
        for group in self.groups:
            for name, tap in group.taps().items():
                taps[name] = tap if surrogate else _detached(tap)

        logits, layers = classifier.run(leaf, taps)
        label = logits.argmax(1)

        gradient = None
        if needs_gradient:
            gradient = input_gradient(margin(logits, label), leaf, keep=surrogate).requires_grad_(surrogate)
            logits = logits if surrogate else logits.detach()

        coefficients = self.basis.analyse(x - 0.5)
        return Observation(
            classifier, x, logits, label, margin(logits, label), self.basis, coefficients, layers, gradient
        )


def measure(groups: Iterable[SignalGroup], seen: Observation) -> dict[str, Tensor]:
    """N × each group's signals."""
    return {group.name: torch.column_stack(group(seen)) for group in groups}


def _detached(tap: Tap) -> Tap:
    return lambda output: tap(output.detach())
