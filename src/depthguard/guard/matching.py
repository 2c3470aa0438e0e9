"""Giving a saved guard the model, and any witness, that it was fitted with."""

from dataclasses import replace

from depthguard.errors import DepthguardError, warn
from depthguard.guard.file.stored import StoredGuard
from depthguard.guard.fitted import FittedGuard, ModelFacts, Record
from depthguard.guard.remembered import load_remembered, must_be_named, unnamed_function
from depthguard.guard.witness import paired
from depthguard.models.backend import Source
from depthguard.models.classifier import Classifier, require_classifier
from depthguard.models.description import Description, Device, Role
from depthguard.models.endpoints import Unavailable
from depthguard.models.fingerprint import has_fingerprint
from depthguard.models.guarded import GuardedModel
from depthguard.models.options import same_values
from depthguard.models.outputs import Outputs, SeveralOutputs
from depthguard.models.picture_functions import OwnFunction
from depthguard.models.resizing import Resize


def restore(
    stored: StoredGuard, classifier: Classifier | None, witness: Classifier | None, device: Device = "cpu"
) -> FittedGuard:
    """Join a guard file with its models. One that is not given is loaded from what the file remembers."""
    record = stored.record
    if classifier is None:
        classifier = load_remembered(record.model, "model", stored.path, Description(), device)
    matched = _matched(record.model, "model", classifier)

    if record.witness is not None:
        witness = witness or load_remembered(
            record.witness, "witness", stored.path, Description(), matched.device
        )
        witness = paired(matched, _matched(record.witness, "witness", witness))
    elif witness is not None:
        warn(f"{stored.path} was fitted without a witness, so the witness is not used")
        witness = None

    model = GuardedModel(matched, witness, record.protected, record.cutoff)
    return FittedGuard(model, stored.detector(matched.device), record)


def as_loaded(record: Record, classifier: GuardedModel) -> Record:
    """The record to save: with the places where its models were found, and the depth that is in use."""
    witness = record.witness
    if witness is not None and classifier.witness is not None:
        witness = replace(witness, source=_current_source(witness.source, classifier.witness.backend.source))

    model = replace(
        record.model,
        source=_current_source(record.model.source, classifier.backend.source),
        preprocessing=classifier.preprocessing,
    )
    return replace(record, model=model, witness=witness)


def _current_source(remembered: Source | None, used: Source | None) -> Source | None:
    """A guard that can load its own model does not lose that by being given one that must be named."""
    if remembered is None or used is None:
        return used or remembered

    return remembered if must_be_named(used) and not must_be_named(remembered) else used


def _matched(facts: ModelFacts, role: Role, classifier: Classifier) -> Classifier:
    """The same model, read as the guard reads it. Another model, or another option, is refused."""
    require_classifier(classifier, role)

    # An earlier release took a function's BGR for RGB, and a guard of that time still does.
    given = classifier.preprocessing
    stored = facts.preprocessing.resize
    if isinstance(stored, OwnFunction) and isinstance(given.resize, OwnFunction) and not stored.by_colours:
        assert given.resize.measured is not None
        if given.resize.measured.gives_bgr or given.resize.measured.normalisation:
            classifier = classifier.replace(preprocessing=replace(given, mean=None, std=None, bgr=False))
    _check_normalisation(facts, role, classifier)

    # The depth belongs to the images at hand, which may come from another sensor.
    bits = classifier.preprocessing.bits or facts.preprocessing.bits
    matched = classifier.replace(
        preprocessing=replace(
            facts.preprocessing, bits=bits, resize=_matched_resize(facts, role, classifier)
        ),
        outputs=replace(facts.outputs, classes=classifier.classes or facts.classes),
    )

    try:
        matched = matched.replace(outputs=_stored_outputs(matched))
    except DepthguardError as error:
        if has_fingerprint(classifier.model, facts.fingerprint) or isinstance(error, Unavailable):
            raise
        raise _other_weights(role) from error

    _check_options(facts, role, classifier, matched)
    if facts.describes(matched):
        return matched
    if not has_fingerprint(classifier.model, facts.fingerprint):
        raise _other_weights(role)

    raise DepthguardError(
        f"this guard was fitted on a {role} that gives other outputs on the same images: "
        "load the same code and weights, or fit a new guard"
    )


def _other_weights(role: Role) -> DepthguardError:
    return DepthguardError(
        f"this guard was fitted on a {role} with other weights (the fingerprints differ): name the same with "
        f"--{role} and --weights, in the same precision and format, or fit a new guard with fit --like"
    )


def _stored_outputs(classifier: Classifier) -> Outputs:
    """A stored guard that names none of several outputs was fitted on the first."""
    try:
        classifier.profile(classifier.preprocessing.shape)
    except SeveralOutputs as error:
        return replace(classifier.outputs, name=error.names[0])

    return classifier.outputs


def _matched_resize(facts: ModelFacts, role: Role, classifier: Classifier) -> Resize | None:
    """The guard's own. One that the user gives must agree with it, unless the guard has none."""
    given = classifier.preprocessing.resize
    fitted = facts.preprocessing.resize
    if role == "witness":
        return fitted
    if fitted is None:
        return given and given.at_size(facts.preprocessing.shape[1:])

    if isinstance(fitted, OwnFunction):
        if not isinstance(given, OwnFunction) or given.measured is None:
            raise unnamed_function(fitted)

        given = given.measured_as(fitted)
        if not given.agrees_with(fitted):
            raise DepthguardError(
                f"this guard was fitted with {fitted}, and the one given makes other pixels: "
                "give the same, or fit a new guard"
            )
        return replace(fitted, measured=given.measured)

    if given is not None and given.is_chosen and not given.agrees_with(fitted):
        raise DepthguardError(
            f"this guard was fitted with the resize '{fitted}', not '{given}': "
            "give the same, leave it out, or fit a new guard"
        )

    fitted.require_same_pixels()  # a missing library shows now too, and not at the first upload

    return fitted


def _check_normalisation(facts: ModelFacts, role: Role, classifier: Classifier) -> None:
    for name, neutral in (("mean", 0), ("std", 1)):
        given = getattr(classifier.preprocessing, name)
        fitted = getattr(facts.preprocessing, name)
        if given is not None and not same_values(given, fitted or (neutral,)):
            raise DepthguardError(
                f"this guard's {role} was fitted with the normalisation {name}={fitted}, not {given}: "
                "give the same, or leave it out"
            )


def _check_options(facts: ModelFacts, role: Role, classifier: Classifier, matched: Classifier) -> None:
    """An option that is left out is taken from the guard. One that is given must agree with it."""
    given = classifier.preprocessing
    fitted = facts.preprocessing
    options = [
        ("bgr", given.bgr or None, fitted.bgr),
        ("probabilities", classifier.outputs.probabilities, facts.outputs.probabilities),
        ("output", classifier.outputs.name, matched.profile(fitted.shape).output or classifier.outputs.name),
    ]

    for name, value, fitted_value in options:
        if value is not None and value != fitted_value:
            raise DepthguardError(
                f"this guard's {role} was fitted with {name}={fitted_value}, not {value}: "
                "leave that out, or fit a new guard"
            )
