"""Looking inside the model of a Problem, which may be wrapped in views and in the way from a file."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from depthguard.attacks.survival import ViewedModel
from depthguard.attacks.upload import Route, UploadedModel
from depthguard.models.classifier import Classifier

Model = Callable[[Tensor], Tensor]


def victim_of(model: Model) -> Classifier:
    victim = model.classifier if isinstance(model, ViewedModel | UploadedModel) else model
    assert isinstance(victim, Classifier)

    return victim


def route_of(model: Model) -> Route | None:
    """None unless the attack is on files."""
    if isinstance(model, ViewedModel):
        return route_of(model.model)

    return model.route if isinstance(model, UploadedModel) else None


def with_network(model: Model, network: Model) -> Model:
    """The same wrappers, around another network."""
    if isinstance(model, ViewedModel | UploadedModel):
        return replace(model, model=with_network(model.model, network))

    return network
