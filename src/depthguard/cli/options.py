"""Options that several commands share, above all the group that names the model and its witness."""

import functools
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from depthguard import specs
from depthguard.errors import DepthguardError, warn

if TYPE_CHECKING:
    from depthguard.guard.guard import Guard
    from depthguard.models.classifier import Classifier
    from depthguard.models.preprocessing import Preprocessing

Channels = tuple[float, ...]  # a value for each channel, or one for all

GuardFile = Annotated[Path, typer.Argument(metavar="GUARD", help="A guard file written by `fit`.")]
Seed = Annotated[int, typer.Option(help="The same seed and data give the same result.")]
Float = Annotated[bool, typer.Option("--float", help="Keep float pixels, as the papers do, not 8-bit ones.")]
Reference = Annotated[
    Path | None, typer.Option(help="Images that describe each class; may be training data.")
]
Adversarial = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="A file written by `attack`. May be repeated.")
]


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE",
            help="file.py:factory, module:factory, zoo:NAME, timm:NAME, hf:NAME, FILE.onnx, a TorchScript "
            "file, or http://HOST/v2/models/NAME.",
        ),
    ] = None
    weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A safetensors or torch checkpoint.")
    ] = None
    mean: Annotated[str | None, typer.Option(metavar="R,G,B", help="Subtracted from [0, 1] pixels.")] = None
    std: Annotated[str | None, typer.Option(metavar="R,G,B", help="Divides the pixels after that.")] = None
    size: Annotated[
        str | None, typer.Option(metavar="PIXELS", help="The model's input: a side, or HEIGHTxWIDTH.")
    ] = None
    resize: Annotated[
        str | None,
        typer.Option(
            metavar="HOW", help="How your service gives an image that size: crop, stretch or letterbox."
        ),
    ] = None
    interpolation: Annotated[
        str | None,
        typer.Option(metavar="FILTER", help="nearest, bilinear (the default), bicubic or lanczos."),
    ] = None
    preprocess: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="file.py:function, your own step from a PIL picture to pixels."),
    ] = None
    bits: Annotated[
        int | None, typer.Option(min=8, max=16, help="The sensor's depth, such as 12, for 16-bit images.")
    ] = None
    bgr: Annotated[bool, typer.Option("--bgr", help="The model takes blue, green, red.")] = False
    output: Annotated[
        str | None, typer.Option(metavar="KEY", help="The position or key of the logits among the outputs.")
    ] = None
    probabilities: Annotated[
        bool | None,
        typer.Option("--probabilities/--logits", help="What the model returns. By default it is checked."),
    ] = None
    classes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A text file with one class name on each line.")
    ] = None
    device: Annotated[str, typer.Option(metavar="NAME", help="cpu, cuda, cuda:1 and so on.")] = "cpu"
    witness: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="A second model for the same classes, named as --model is."),
    ] = None
    witness_weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The witness's checkpoint.")
    ] = None
    witness_mean: Annotated[
        str | None, typer.Option(metavar="R,G,B", help="By default its hub's, and else the model's.")
    ] = None
    witness_std: Annotated[str | None, typer.Option(metavar="R,G,B", help="Likewise.")] = None
    stand_in: Annotated[
        str | None,
        typer.Option(metavar="SOURCE", help="If the model gives no gradients, a similar one for attacks."),
    ] = None
    stand_in_weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The stand-in's checkpoint.")
    ] = None
    stand_in_mean: Annotated[str | None, typer.Option(metavar="R,G,B", help="As for the witness.")] = None
    stand_in_std: Annotated[str | None, typer.Option(metavar="R,G,B", help="Likewise.")] = None

    @property
    def files(self) -> tuple[Path | None, ...]:
        """What these options read, for `check_output`."""
        from depthguard.models.locations import local_file
        from depthguard.models.model_files import files_behind

        named = filter(None, map(local_file, (self.model, self.witness, self.stand_in, self.preprocess)))
        sources = [file for path in named for file in files_behind(path)]

        return self.weights, self.witness_weights, self.stand_in_weights, self.classes, *sources

    @property
    def sides(self) -> tuple[int, int] | None:
        """``--size``, as the height and the width."""
        if self.size is None:
            return None

        words = re.split(r"\s*[x×,]\s*", self.size.strip().lower())
        if len(words) > 2 or not all(word.isdecimal() and int(word) > 0 for word in words):
            raise DepthguardError(
                f"--size {self.size}: give a side such as 224, or HEIGHTxWIDTH such as 224x320"
            )

        return int(words[0]), int(words[-1])

    def reading(self) -> dict[str, Any]:
        """The options for how images are read, as ``load_classifier`` takes them."""
        return {
            "resize": self.resize,
            "interpolation": self.interpolation,
            "preprocess": None if self.preprocess is None else _function_named(self.preprocess),
            "bits": self.bits,
            "bgr": self.bgr,
        }

    def classifier(self) -> "Classifier":
        """The model, which carries any witness and stand-in that were named."""
        from depthguard.models.sources import load_classifier

        if self.model is None:
            raise DepthguardError("no model was named: give --model, such as --model net.py:build")
        if self.witness is None and self._mentions_witness:
            raise DepthguardError("no witness was named: give --witness, such as --witness zoo:resnet56")

        mean, std = _normalisation(self.mean, self.std)
        classifier = load_classifier(
            self.model,
            self.weights,
            mean=mean,
            std=std,
            size=self.sides,
            device=self.device,
            output=self.output,
            probabilities=self.probabilities,
            **self.reading(),
        )
        self._name_classes(classifier)
        classifier.stand_in = self._stand_in(classifier.preprocessing)

        if self.witness is None:
            return classifier
        return classifier.with_witness(self._second_model("witness", classifier.preprocessing))

    def guard(self, path: Path) -> "Guard":
        """Open a guard. What these options leave out, the guard remembers."""
        from depthguard.guard.file.stored import StoredGuard
        from depthguard.guard.guard import guard_of
        from depthguard.guard.matching import MODEL, WITNESS, rebuild_classifier, restore

        stored = StoredGuard(path)
        record = stored.record
        fitted_size = record.model.preprocessing.size
        if self.sides not in (None, fitted_size):
            raise DepthguardError(f"this guard was fitted at the size {fitted_size}: leave --size out")

        classifier = rebuild_classifier(record.model, MODEL, path, self.model, self.weights, self.device)
        _claim_normalisation(classifier, self.mean, self.std)
        self._claim_options(classifier)
        self._name_classes(classifier)
        classifier.stand_in = self._stand_in(record.model.preprocessing)

        witness = None
        if record.witness is not None:
            witness = rebuild_classifier(
                record.witness, WITNESS, path, self.witness, self.witness_weights, self.device
            )
            _claim_normalisation(witness, self.witness_mean, self.witness_std)
        elif self._mentions_witness:
            warn(f"{path} was fitted without a witness, so the witness is not used")

        return guard_of(restore(stored, classifier, witness))

    @property
    def _mentions_witness(self) -> bool:
        return any((self.witness, self.witness_weights, self.witness_mean, self.witness_std))

    def _stand_in(self, model: "Preprocessing") -> "Classifier | None":
        if self.stand_in is not None:
            return self._second_model("stand_in", model)
        if any((self.stand_in_weights, self.stand_in_mean, self.stand_in_std)):
            raise DepthguardError("no stand-in was named: give --stand-in, such as --stand-in zoo:resnet56")

        return None

    def _second_model(self, field: str, model: "Preprocessing") -> "Classifier":
        """The witness or the stand-in, whose four options start with ``field``."""
        from depthguard.models.locations import kind_of
        from depthguard.models.sources import for_second_model, load_classifier

        source = getattr(self, field)
        weights = getattr(self, f"{field}_weights")
        mean, std = _normalisation(getattr(self, f"{field}_mean"), getattr(self, f"{field}_std"))

        # Others take the model's normalisation later, but the zoo would first warn that it has none.
        if mean is None and std is None and kind_of(source) == "zoo":
            mean = model.mean
            std = model.std

        try:
            return load_classifier(source, weights, mean=mean, std=std, device=self.device)
        except DepthguardError as error:
            raise for_second_model(error, field.replace("_", "-")) from error

    def _claim_options(self, classifier: "Classifier") -> None:
        """Set what the user gave, for the guard to compare with what it remembers."""
        classifier.outputs = classifier.outputs_given(self.output, self.probabilities)

        claimed = classifier.preprocessing
        classifier.preprocessing = claimed.overridden(claimed.mean, claimed.std, **self.reading())

    def _name_classes(self, classifier: "Classifier") -> None:
        if self.classes is None:
            return

        try:
            lines = self.classes.read_text("utf-8-sig").splitlines()
        except UnicodeDecodeError as error:
            raise DepthguardError(f"{self.classes} is not UTF-8 text: save it as UTF-8") from error

        classifier.classes = tuple(line.strip() for line in lines if line.strip())


def takes_model(command: Callable[..., None]) -> Callable[..., None]:
    """Spread a command's first parameter, a ModelOptions, into its flags."""
    own = list(inspect.signature(command).parameters.values())[1:]
    shared = [
        inspect.Parameter(
            field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type
        )
        for field in fields(ModelOptions)
    ]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        options = {parameter.name: arguments.pop(parameter.name) for parameter in shared}
        command(ModelOptions(**options), **arguments)

    wrapper.__signature__ = inspect.Signature(own + shared)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in own + shared}
    return wrapper


def check_output(path: Path, *inputs: Path | None) -> None:
    """Refuse, before any long work, an output that is a folder or would overwrite an input."""
    if path.is_dir():
        raise DepthguardError(f"--out {path} is a folder: give a file name")
    if any(other is not None and other.resolve() == path.resolve() for other in inputs):
        raise DepthguardError(f"--out {path} is also an input: choose another name")

    path.parent.mkdir(parents=True, exist_ok=True)


def _function_named(source: str) -> Any:
    from depthguard.models.named_code import named_in_code

    with named_in_code(
        source.strip(), "preprocess", "path/to/file.py:function or package.module:function"
    ) as found:
        return found


def _claim_normalisation(classifier: "Classifier", mean: str | None, std: str | None) -> None:
    """Set what the user gave, even if that is nothing, for the guard to compare with what it remembers."""
    means, stds = _normalisation(mean, std)
    classifier.preprocessing = replace(classifier.preprocessing, mean=means, std=stds)


def _normalisation(mean: str | None, std: str | None) -> tuple[Channels | None, Channels | None]:
    return _numbers(mean, "mean"), _numbers(std, "std")


def _numbers(text: str | None, name: str) -> Channels | None:
    from depthguard.models.preprocessing import channel_values

    if text is None:
        return None

    values: list[Any] = text.strip("()[] ").replace(",", " ").split()
    with suppress(ValueError, ZeroDivisionError):  # what stays text is refused below
        values = [specs.number(word) for word in values]

    return channel_values(values, name)
