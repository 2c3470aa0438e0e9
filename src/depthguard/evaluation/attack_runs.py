"""One attack on the test images: which it tried, and with which it succeeded."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from depthguard.attacks.attacked import Attacked
from depthguard.data.imageset import ImageSet
from depthguard.data.loading import open_adversarial, predictions, unpack_attacks
from depthguard.data.splits import with_sources
from depthguard.errors import DepthguardError
from depthguard.evaluation.cache import AttackCache
from depthguard.evaluation.findings import Finding
from depthguard.evaluation.suites import Planned
from depthguard.models.classifier import Classifier
from depthguard.models.guarded import guarded, is_among
from depthguard.numerics.norms import to_8_bit

_CHUNK = 64


@dataclass(frozen=True)
class AttackRun:
    name: str
    planned: Planned | None  # None for the user's own images
    tried: Tensor  # the sources that the model had right
    positives: ImageSet  # the attacks that fool it

    @property
    def family(self) -> str:
        return self.planned.attack.method.family if self.planned else "supplied"

    def without(self, sources: Tensor) -> "AttackRun":
        tried = self.tried[~torch.isin(self.tried, sources)]
        positives = self.positives[~torch.isin(self.positives.ids, sources)]

        return replace(self, tried=tried, positives=positives)


def generated(planned: Planned, images: ImageSet, right: Tensor, cache: AttackCache) -> AttackRun:
    attacked = cache.attack(images, planned.attack)
    success = torch.from_numpy(attacked.success)
    positives = open_adversarial(attacked, cache.classifier)

    return AttackRun(planned.name, planned, images.ids[right | success], positives)


def unchanged(images: ImageSet, classifier: Classifier, rounded: bool) -> ImageSet:
    """Clean images that have gone the way of an attack's output, in the opposite order."""
    reversed_images = images[torch.arange(len(images)).flip(0)]

    parts = []
    for chunk in reversed_images.chunks(_CHUNK):
        x = chunk.load()
        success = torch.ones(len(x), dtype=torch.bool)
        parts.append(Attacked.of(x, chunk.y, success, x, rounded))

    return open_adversarial(Attacked.join(parts), classifier)


def supplied(
    data: Any, name: str, clean: ImageSet, classifier: Classifier, rounded: bool
) -> tuple[AttackRun, list[Finding]]:
    """The user's own attacks. Their claim of success is checked against this model."""
    rows, claimed = _open_with_failures(data, classifier)
    findings = []

    protected = guarded(classifier).protected
    if protected and rows.labels is not None:
        is_threat = is_among(rows.y, protected)
        if not is_threat.any():
            raise DepthguardError(f"{name} holds no attack on a protected class: make it with --protect")
        rows, claimed = rows[is_threat], claimed[is_threat]

    rows = with_sources(rows, clean)

    predicted = predictions(rows, classifier)
    if rows.labels is None:
        right = ~claimed
        text = "It has no labels, so its images are taken to fool the model. Save the true labels as y."
        findings.append(Finding("warning", f"{name} could not be verified", text))
    else:
        right = predicted == rows.y
    right |= is_among(predicted, protected)
    fooled = claimed & ~right

    failed = int((claimed & right).sum())
    if failed:
        text = f"{failed} of its {int(claimed.sum())} attacks do not fool this model, and count as failures."
        findings.append(Finding("warning", f"{name} holds attacks that fail", text))

    if rounded and _holds_float_pixels(rows[claimed]):
        text = "They were judged as they are. Saved as 8-bit images, some may stop fooling the model."
        findings.append(Finding("warning", f"{name} holds float pixels", text))

    run = AttackRun(name, None, rows.ids[fooled | right], rows[fooled])

    return run, findings


def _open_with_failures(data: Any, classifier: Classifier) -> tuple[ImageSet, Tensor]:
    """Every row, and which of them claim success."""
    data = unpack_attacks(data)

    successes = open_adversarial(data, classifier)  # this also checks the claims' shape
    if not isinstance(data, Mapping) or "success" not in data:
        return successes, torch.ones(len(successes), dtype=torch.bool)

    without_claims = {key: value for key, value in data.items() if key != "success"}
    claimed = torch.from_numpy(np.array(data["success"], bool))

    return open_adversarial(without_claims, classifier), claimed


def _holds_float_pixels(images: ImageSet) -> bool:
    x = images[:_CHUNK].load()

    return bool(((to_8_bit(x) - x).abs() > 1e-5).any())
