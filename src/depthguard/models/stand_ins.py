"""Gradients for a model that has none: from its copy in torch, or from a stand-in that the user names."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from depthguard.errors import DepthguardError, warn
from depthguard.models.gradients import NoGradients, input_gradient, with_gradient_of
from depthguard.models.layers import Tap
from depthguard.numerics.noise import generator

if TYPE_CHECKING:
    from depthguard.models.classifier import Classifier

AnyClassifier = TypeVar("AnyClassifier", bound="Classifier")

SAMPLE_SIZE = 128  # images, for the checks

_FEWEST_IMAGES = 20  # on fewer, a good stand-in may disagree by chance
_LEAST_AGREEMENT = 0.2  # of the way from chance to always


def gradient_source(classifier: "Classifier", x: Tensor) -> "Classifier | None":
    """The model whose gradients serve for images like these, unless that is the classifier itself."""
    return _torch_copy(classifier, x) or stand_in_for(classifier, x)


def with_stand_in(classifier: AnyClassifier, stand_in: "Classifier | None") -> AnyClassifier:
    return classifier.replace(backend=replace(classifier.backend, stand_in=stand_in))


def stand_in_for(classifier: "Classifier", x: Tensor) -> "Classifier | None":
    """A model that has gradients keeps to its own, so a stand-in never changes a score."""
    named = classifier.backend.stand_in
    if named is None or _gives_gradients(classifier, x):
        return None

    stand_in = named.replace(preprocessing=named.preprocessing.normalised_like(classifier.preprocessing))
    n_classes = classifier.profile(x.shape[1:]).n_classes
    try:
        n_guessed = stand_in.profile(x.shape[1:]).n_classes
    except DepthguardError as error:
        raise DepthguardError(f"the stand-in cannot take the model's images: {error}") from error

    if n_guessed != n_classes:
        raise DepthguardError(
            f"the stand-in has {n_guessed} classes and the model has {n_classes}: "
            "give a stand-in for the same classes"
        )
    if not _gives_gradients(stand_in, x):
        raise DepthguardError("the stand-in gives no gradients either: give a PyTorch model that does")

    return stand_in


def run_with_gradients_of(
    source: "Classifier", classifier: "Classifier", x: Tensor, taps: Mapping[str, Tap]
) -> tuple[Tensor, dict[str, Any]]:
    """The values are the classifier's own. Only its copy in torch has gradients for the layers too."""
    stand_in = classifier.backend.stand_in
    is_stand_in = stand_in is not None and source.model is stand_in.model
    whole = dict.fromkeys(taps, torch.clone)

    with classifier.in_use(), torch.enable_grad():
        logits, layers = classifier.run_itself(x.detach(), whole)
        if is_stand_in:
            its_logits, its_layers = source.run(x.to(source.device), {})
        else:
            its_logits, its_layers = source.run_itself(x, whole)

        for name, layer in its_layers.items():
            layers[name] = with_gradient_of(layers[name], layer)
        tapped = {name: tap(layers[name]) for name, tap in taps.items()}

        return with_gradient_of(logits, its_logits.to(x.device)), tapped


def check_gradient_source(classifier: "Classifier", sample: Iterable[Tensor]) -> None:
    """Drop a copy in torch that differs from the model, and refuse a stand-in for another task.

    Attacks that follow wrong gradients fail, and the model would look robust.
    """
    backend = classifier.backend
    if backend.traits is not backend.module and backend.stand_in is None:
        return

    batches = list(sample)
    for x in batches:
        backend.traits.check_copy(classifier.inputs(x), classifier.profile(x.shape[1:]).chosen)

    if backend.stand_in is None or sum(map(len, batches)) < _FEWEST_IMAGES:
        return

    stand_in = stand_in_for(classifier, batches[0])
    if stand_in is None:
        warn("the model gives gradients of its own, so the stand-in is not used")
        return

    agrees = torch.cat([stand_in(x).argmax(1).cpu() == classifier(x).argmax(1).cpu() for x in batches])
    agreement = float(agrees.float().mean())
    chance = 1 / classifier.profile(batches[0].shape[1:]).n_classes

    if agreement < chance + _LEAST_AGREEMENT * (1 - chance):
        raise DepthguardError(
            f"the stand-in agrees with the model on {agreement:.0%} of the images, where chance is "
            f"{chance:.0%}: check its weights, its mean and std, and the order of its classes"
        )


def _torch_copy(classifier: "Classifier", x: Tensor) -> "Classifier | None":
    """It shares the model's dry runs."""
    backend = classifier.backend
    with classifier.in_use():
        module = backend.traits.converted(x, classifier.profile(x.shape[1:]).chosen)

    return None if module is None else classifier.replace(backend=replace(backend, module=module))


def _gives_gradients(classifier: "Classifier", x: Tensor) -> bool:
    """Whether it does without a stand-in, for images of this shape."""
    if classifier.backend.traits is classifier.model:
        return _torch_copy(classifier, x) is not None

    known = classifier.backend.has_gradients
    shape = x.shape[1:]
    if shape not in known:
        with classifier.in_use(), torch.enable_grad():
            trial = torch.rand(4, *shape, generator=generator("trial")).to(classifier.device).requires_grad_()
            try:
                known[shape] = bool(input_gradient(classifier.run_itself(trial, {})[0][:, 0], trial).any())
            except NoGradients:
                known[shape] = False

    return known[shape]
