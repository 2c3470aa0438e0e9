"""Looking inside the model of a Problem, which may be wrapped in views, a file's route and a direction."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from depthguard.attacks.direction import MergedModel, merged_labels
from depthguard.attacks.problem import Problem
from depthguard.attacks.survival import ViewedModel
from depthguard.attacks.upload import Route, UploadedModel
from depthguard.models.classifier import Classifier
from depthguard.models.guarded import GuardedModel, guarded

Model = Callable[[Tensor], Tensor]
Wrapper = ViewedModel | UploadedModel | MergedModel


def directed(problem: Problem) -> Problem:
    """The problem of leaving the victim's protected classes, for rows that are in them."""
    victim = victim_of(problem.model)
    if len(victim.protected) < 2:
        return problem

    model = MergedModel(problem.model, victim)
    return replace(problem, model=model, y=merged_labels(problem.y, victim.protected))


def victim_of(model: Model) -> GuardedModel:
    victim = model.classifier if isinstance(model, Wrapper) else model
    assert isinstance(victim, Classifier)

    return guarded(victim)


def route_of(model: Model) -> Route | None:
    """None unless the attack is on files."""
    if isinstance(model, ViewedModel | MergedModel):
        return route_of(model.model)

    return model.route if isinstance(model, UploadedModel) else None


def with_network(model: Model, network: Model) -> Model:
    """The same wrappers, around another network."""
    if isinstance(model, Wrapper):
        return replace(model, model=with_network(model.model, network))

    return network
