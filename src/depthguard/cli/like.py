"""``fit --like``: the choices that made a guard, to make them again."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from depthguard.cli.options import ModelOptions
from depthguard.errors import DepthguardError, warn

if TYPE_CHECKING:
    from depthguard.guard.fitted import ModelFacts
    from depthguard.models.classifier import Classifier, Source


@dataclass(frozen=True)
class FitChoices:
    classifier: "Classifier"  # which carries any witness
    spec: str = "fusion"
    fpr: float = 0.05
    seed: int = 0
    per_class: bool = False

    def overridden(self, **given: Any) -> Self:
        return replace(self, **{name: value for name, value in given.items() if value is not None})


def choices_like(path: Path, given: ModelOptions, *, has_adversarial: bool) -> FitChoices:
    """The guard's choices, with whatever ``given`` says of the model in the place of its own."""
    from depthguard.guard.file.stored import StoredGuard

    record = StoredGuard(path).record
    if "adversarial" in record.images and not has_adversarial:
        warn(f"{path} also learnt from files of attacks, which it does not hold: give --adversarial again")

    options = given
    is_like = not _is_another_hub_model(given.model, record.model)
    if is_like:
        options = _with_model(options, record.model, path)
    if record.witness is not None and not _is_another_hub_model(given.witness, record.witness):
        options = _with_witness(options, record.witness, path)

    # The guard may hold the resize that --interpolation needs.
    classifier = (replace(options, interpolation=None) if is_like else options).classifier()
    if is_like:
        _read_images_alike(classifier, record.model, given)

    return FitChoices(classifier, record.spec, record.fpr, record.seed, record.per_class is not None)


def _is_another_hub_model(name: str | None, facts: "ModelFacts") -> bool:
    """Such a model brings its own preprocessing and class names."""
    if name is None or not name.strip().startswith(("timm:", "hf:")):
        return False

    return facts.source is None or facts.source.name != name.strip()


def _with_model(given: ModelOptions, facts: "ModelFacts", path: Path) -> ModelOptions:
    source = _source(given.model, facts, path, "model")
    mean, std = _normalisation(given.mean, given.std, facts)

    options = replace(given, model=source.name, weights=given.weights or _path(source), mean=mean, std=std)
    if given.output is None:
        options = replace(options, output=facts.outputs.name)
    if given.probabilities is None:
        options = replace(options, probabilities=facts.outputs.probabilities or None)

    return options


def _with_witness(given: ModelOptions, facts: "ModelFacts", path: Path) -> ModelOptions:
    source = _source(given.witness, facts, path, "witness")
    mean, std = _normalisation(given.witness_mean, given.witness_std, facts)
    weights = given.witness_weights or _path(source)

    return replace(given, witness=source.name, witness_weights=weights, witness_mean=mean, witness_std=std)


def _source(name: str | None, facts: "ModelFacts", path: Path, role: str) -> "Source":
    """The guard's weights go only with the factory that they were made for."""
    from depthguard.models.classifier import Source
    from depthguard.models.locations import possible_sources
    from depthguard.models.sources import must_be_named, why_it_must_be_named

    remembered = facts.source and possible_sources(facts.source, path)[0]
    if name is None:
        if remembered is None or must_be_named(remembered.name):
            raise DepthguardError(
                f"the {role} of {path} is {why_it_must_be_named(remembered)}: name it with --{role}"
            )
        return remembered

    if remembered is None or remembered.name.rpartition(":")[2] != name.rpartition(":")[2]:
        return Source(name)

    return replace(remembered, name=name)


def _path(source: "Source") -> Path | None:
    return None if source.weights is None else Path(source.weights)


def _normalisation(mean: str | None, std: str | None, facts: "ModelFacts") -> tuple[str | None, str | None]:
    if mean is not None or std is not None:
        return mean, std

    fitted = facts.preprocessing
    return ",".join(map(str, fitted.mean or (0,))), ",".join(map(str, fitted.std or (1,)))


def _read_images_alike(classifier: "Classifier", facts: "ModelFacts", given: ModelOptions) -> None:
    from depthguard.models.hub_resizing import Library
    from depthguard.models.picture_functions import OwnFunction
    from depthguard.models.resizing import Window

    loaded = classifier.preprocessing
    fitted = facts.preprocessing
    if given.mean is not None or given.preprocess is not None:
        fitted = replace(fitted, mean=loaded.mean, std=loaded.std)

    if isinstance(fitted.resize, OwnFunction) and given.preprocess is None and given.resize is None:
        raise DepthguardError(
            f"that guard's images go through {fitted.resize}, which a guard file never imports: "
            "name it with --preprocess"
        )
    # A window only came near what the library does.
    if isinstance(fitted.resize, Window) and isinstance(loaded.resize, Library):
        fitted = replace(fitted, resize=loaded.resize.at_size(fitted.shape[1:]))

    classifier.preprocessing = fitted.overridden(size=given.sides, **given.reading())
    if given.classes is None:
        classifier.classes = facts.classes
