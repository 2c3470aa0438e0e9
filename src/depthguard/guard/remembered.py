"""Loading a model that a guard remembers, with whatever the user says of it in the place of the guard's."""

import os
from dataclasses import replace
from pathlib import Path

from depthguard.errors import DepthguardError
from depthguard.guard.fitted import ModelFacts
from depthguard.models.backend import Source
from depthguard.models.checkpoints import SeveralCopies
from depthguard.models.classifier import Classifier
from depthguard.models.description import Description, Device, Role, errors_of
from depthguard.models.hub_resizing import Library
from depthguard.models.locations import kind_of, moved
from depthguard.models.picture_functions import OwnFunction
from depthguard.models.resizing import CentralWindow
from depthguard.models.sources import build

_CODE = {"factory": "Python code", "file": "TorchScript code", "address": "behind an address"}


def load_remembered(
    facts: ModelFacts,
    role: Role,
    guard_file: Path,
    given: Description,
    device: Device,
    *,
    to_refit: bool = False,
) -> Classifier:
    """To open the guard, which then refuses whatever differs from its fit, or to fit a new one like it."""
    options = given.options
    preprocessing = facts.preprocessing
    outputs = replace(facts.outputs, classes=facts.classes)

    # Another hub model brings its own preprocessing and class names.
    is_hub = given.source is not None and kind_of(given.source) in ("timm", "hf")
    if to_refit and is_hub and (facts.source is None or facts.source.name != str(given.source).strip()):
        return given.load(role, device)
    if not to_refit and options.size not in (None, preprocessing.size):
        raise DepthguardError(f"this guard was fitted at the size {preprocessing.size}: leave --size out")

    _require_named(facts, role, given, may_resize=to_refit)
    source = _source(facts.source, guard_file, given)

    with errors_of(role):
        trusts_logits = options.probabilities is False if to_refit else not outputs.probabilities
        try:
            built = build(source.name, source.weights, device, trusts_logits=trusts_logits)
        except SeveralCopies as error:
            if to_refit:
                raise
            # A stored guard that names none was fitted on the raw weights.
            built = build(
                source.name, f"{source.weights}:{error.keys[0]}", device, trusts_logits=trusts_logits
            )

        if to_refit:
            # New weights have yet to show that their outputs are logits.
            outputs = replace(outputs, probabilities=outputs.probabilities or None)

            # A window only came near what the library does.
            library = built.preprocessing.resize
            if isinstance(preprocessing.resize, CentralWindow) and isinstance(library, Library):
                preprocessing = replace(preprocessing, resize=library.at_size(preprocessing.shape[1:]))

        # A function settles its own normalisation again.
        own = preprocessing.resize
        if isinstance(own, OwnFunction) and options.preprocess is not None and options.mean is None:
            unsettled = given.applied_to(built, replace(preprocessing, mean=None, std=None), outputs)
            if unsettled.preprocessing.mean is not None:
                return unsettled

        return given.applied_to(built, preprocessing, outputs)


def must_be_named(source: Source) -> bool:
    """Code is run, and an address is connected to, only when the caller names it, never for a guard file."""
    return kind_of(source.name) in _CODE


def unnamed_function(function: OwnFunction) -> DepthguardError:
    return DepthguardError(
        f"this guard's images go through {function}, which a guard file never imports: "
        "name it with --preprocess file.py:function, or give the classifier preprocess="
    )


def _require_named(facts: ModelFacts, role: Role, given: Description, *, may_resize: bool) -> None:
    """One message names all that is missing."""
    missing = []
    if given.source is None and (facts.source is None or must_be_named(facts.source)):
        missing.append(_unnamed_model(facts.source, role))

    resize = facts.preprocessing.resize
    is_replaced = given.options.preprocess is not None or (may_resize and given.options.resize is not None)
    if isinstance(resize, OwnFunction) and not is_replaced:
        missing.append(unnamed_function(resize))

    if missing:
        raise DepthguardError("; and ".join(map(str, missing)))


def _source(remembered: Source | None, guard_file: Path, given: Description) -> Source:
    """What the caller names is taken as it is. What the guard remembers may have moved with it."""
    name = given.source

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
