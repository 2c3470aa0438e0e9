"""Loading a model that a guard remembers, with whatever the user says of it in the place of the guard's."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from depthguard.errors import DepthguardError
from depthguard.guard.fitted import ModelFacts
from depthguard.models.checkpoints import SeveralCopies
from depthguard.models.classifier import Classifier, Source
from depthguard.models.description import Description, Device, Role, errors_of
from depthguard.models.hub_resizing import Library
from depthguard.models.locations import kind_of, moved
from depthguard.models.picture_functions import OwnFunction
from depthguard.models.resizing import CentralWindow
from depthguard.models.sources import build

_CODE = {"factory": "Python code", "file": "TorchScript code", "address": "behind an address"}


def load_same(
    facts: ModelFacts, role: Role, guard_file: Path, given: Description, device: Device
) -> Classifier:
    """To open the guard, which then refuses whatever differs from its fit."""
    if given.size not in (None, facts.preprocessing.size):
        raise DepthguardError(
            f"this guard was fitted at the size {facts.preprocessing.size}: leave --size out"
        )

    source = _source(facts.source, role, guard_file, given)
    with errors_of(role):
        built = partial(build, source.name, device=device, trusts_logits=not facts.outputs.probabilities)
        try:
            classifier = built(source.weights)
        except SeveralCopies as error:  # a stored guard that names none was fitted on the raw weights
            classifier = built(f"{source.weights}:{error.keys[0]}")

        classifier.preprocessing = facts.preprocessing
        classifier.outputs = facts.outputs
        classifier.classes = facts.classes

        return given.applied_to(classifier)


def load_like(
    facts: ModelFacts, role: Role, guard_file: Path, given: Description, device: Device
) -> Classifier:
    """To fit a new guard. Another hub model brings its own preprocessing and class names."""
    is_hub = given.source is not None and kind_of(given.source) in ("timm", "hf")
    if is_hub and (facts.source is None or facts.source.name != str(given.source).strip()):
        return given.load(role, device)

    fitted = facts.preprocessing
    if isinstance(fitted.resize, OwnFunction) and given.preprocess is None and given.resize is None:
        raise unnamed_function(fitted.resize)

    source = _source(facts.source, role, guard_file, given)
    with errors_of(role):
        classifier = build(source.name, source.weights, device, trusts_logits=given.probabilities is False)

        # A window only came near what the library does.
        library = classifier.preprocessing.resize
        if isinstance(fitted.resize, CentralWindow) and isinstance(library, Library):
            fitted = replace(fitted, resize=library.at_size(fitted.shape[1:]))

        # New weights have yet to show that their outputs are logits.
        classifier.preprocessing = fitted
        classifier.outputs = replace(facts.outputs, probabilities=facts.outputs.probabilities or None)
        classifier.classes = facts.classes

        return given.applied_to(classifier)


def must_be_named(source: Source) -> bool:
    """Code is run, and an address is connected to, only when the caller names it, never for a guard file."""
    return kind_of(source.name) in _CODE


def unnamed_function(function: OwnFunction) -> DepthguardError:
    return DepthguardError(
        f"this guard's images go through {function}, which a guard file never imports: "
        "name it with --preprocess file.py:function, or give the classifier preprocess="
    )


def _source(remembered: Source | None, role: Role, guard_file: Path, given: Description) -> Source:
    """What the caller names is taken as it is. What the guard remembers may have moved with it."""
    name = given.source
    if name is None and (remembered is None or must_be_named(remembered)):
        raise _unnamed_model(remembered, role)

    # The same factory may be reached by another path. The guard's weights go only with that factory.
    if name is not None and (remembered is None or _last_part(remembered.name) != _last_part(name)):
        remembered = Source(name)
    assert remembered is not None

    found = moved(remembered, guard_file)

    return Source(name or found.name, found.weights if given.weights is None else os.fspath(given.weights))


def _unnamed_model(source: Source | None, role: Role) -> DepthguardError:
    kind = "factory" if source is None else kind_of(source.name)
    what = _CODE[kind] if source is None else f"{_CODE[kind]} ({source.name})"
    verb = {"factory": "imports", "file": "loads", "address": "connects to"}[kind]
    argument = "classifier" if role == "model" else role

    return DepthguardError(
        f"this guard's {role} is {what}, which a guard file never {verb}: "
        f"name it with --{role}, or pass the {argument} to Guard.load"
    )


def _last_part(source: str) -> str:
    return source.rpartition(":")[2]
