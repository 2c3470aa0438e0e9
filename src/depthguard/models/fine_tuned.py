"""What fine-tuning changed in a network, kept apart from the network itself, and far smaller."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from depthguard.cache import digest
from depthguard.errors import DepthguardError
from depthguard.models.classifier import Classifier

_RANK = 64


@dataclass
class WeightChange:
    """The product of two thin matrices, in 16 bits: the change's largest singular values."""

    left: Tensor
    right: Tensor

    @classmethod
    def between(cls, before: Tensor, after: Tensor) -> Self:
        change = (after - before).detach().reshape(len(before), -1).cpu()
        left, values, right = torch.linalg.svd(change, full_matrices=False)
        scale = values[:_RANK].sqrt()

        factors = (left[:, :_RANK] * scale, scale[:, None] * right[:_RANK])
        return cls(*(factor.to(before.device, torch.float16).contiguous() for factor in factors))

    def like(self, weight: Tensor) -> Tensor:
        return (self.left.float() @ self.right.float()).view_as(weight).to(weight)


def private_copy(classifier: Classifier) -> Classifier:
    """In float32 and frozen. The user's own module is never changed."""
    with classifier.in_use():
        module = copy.deepcopy(classifier.model).float()
    for weight in module.parameters():
        weight.requires_grad = False

    return classifier.replace(backend=replace(classifier.backend, module=module))


def weights_by_content(module: nn.Module) -> dict[str, nn.Parameter]:
    """Each weight under a digest of its values, since libraries rename and reorder their modules.

    Weights that equal another cannot be told apart, and are left out.
    """
    found: dict[str, list[nn.Parameter]] = {}
    for weight in module.parameters():
        if weight.is_floating_point() and weight.ndim:
            found.setdefault(digest(weight.float()), []).append(weight)

    return {key: weights[0] for key, weights in found.items() if len(weights) == 1}


def with_changes(classifier: Classifier, changes: Mapping[str, WeightChange]) -> nn.Module:
    """A copy of the module, in which each change is added to the weight that its key names."""
    with torch.inference_mode(False), torch.no_grad():
        module = private_copy(classifier).model
        weights = weights_by_content(module)
        if changes.keys() - weights.keys():
            raise DepthguardError(
                "the witness lacks weights that this guard fine-tuned: load it in the same precision and "
                "format as at the fit, or fit a new guard"
            )

        for key, change in changes.items():
            weights[key].add_(change.like(weights[key]))

    return module
