"""The flags that name the model, its witness and its stand-in. Each group becomes a Description."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from depthguard import specs
from depthguard.errors import DepthguardError, warn

if TYPE_CHECKING:
    from depthguard.api.guard import Guard
    from depthguard.guard.file.stored import StoredGuard
    from depthguard.models.classifier import Classifier
    from depthguard.models.description import Description

_SOURCES = {
    "model": "file.py:factory, module:factory, zoo:NAME, timm:NAME, hf:NAME, FILE.onnx, a TorchScript file, "
    "or http://HOST/v2/models/NAME.",
    "witness": "A backbone, such as hf:facebook/dinov2-small, or a second model for the same classes.",
    "stand-in": "If the model gives no gradients, a similar one for attacks.",
}
# A witness and a stand-in see the model's pixels, so only the model says how images are read.
_READING = ("size", "resize", "interpolation", "preprocess", "bits")


def _flag(metavar: str | None, text: str, default: Any = None, **limits: int) -> Any:
    return field(default=default, metadata={"metavar": metavar, "help": text, **limits})


@dataclass(frozen=True)
class Flags:
    """One model's flags, as they were typed."""

    source: str | None = _flag("SOURCE", "")
    weights: Path | None = _flag("FILE", "A safetensors or torch checkpoint.")
    mean: str | None = _flag("R,G,B", "Subtracted from [0, 1] pixels.")
    std: str | None = _flag("R,G,B", "Divides the pixels after that.")
    size: str | None = _flag("PIXELS", "The model's input: a side, or HEIGHTxWIDTH.")
    resize: str | None = _flag(
        "HOW", "How your service gives an image that size: crop, stretch or letterbox."
    )
    interpolation: str | None = _flag("FILTER", "nearest, bilinear (the default), bicubic or lanczos.")
    preprocess: str | None = _flag("SOURCE", "file.py:function, your own step from a PIL picture to pixels.")
    bits: int | None = _flag("N", "The sensor's depth, such as 12, for 16-bit images.", min=8, max=16)
    bgr: bool = _flag(None, "The model takes blue, green, red.", False)
    output: str | None = _flag("KEY", "The position or key of the logits among the outputs.")
    probabilities: bool | None = _flag(None, "What the model returns. By default it is checked.")
    classes: Path | None = _flag("FILE", "A text file with one class name on each line.")

    @property
    def are_given(self) -> bool:
        return self != Flags()

    def description(self) -> "Description":
        from depthguard.models.description import Description
        from depthguard.models.options import ModelOptions

        parsed = {
            "mean": _numbers(self.mean, "mean"),
            "std": _numbers(self.std, "std"),
            "size": _sides(self.size),
            "preprocess": _function(self.preprocess),
            "classes": _lines(self.classes),
        }
        options = vars(self) | parsed

        return Description(options.pop("source"), options.pop("weights"), ModelOptions(**options))


@dataclass(frozen=True)
class ModelFlags:
    model: Flags = Flags()
    witness: Flags = Flags()
    stand_in: Flags = Flags()
    device: str = "cpu"

    @property
    def by_role(self) -> dict[str, Flags]:
        return dict(zip(_SOURCES, (self.model, self.witness, self.stand_in), strict=True))

    @property
    def files(self) -> list[Path | None]:
        """What these options read, for `check_output`."""
        from depthguard.models.locations import local_file
        from depthguard.models.model_files import files_behind

        files = []
        for flags in self.by_role.values():
            files += [flags.weights, flags.classes]
            for path in filter(None, map(local_file, (flags.source, flags.preprocess))):
                files += files_behind(path)

        return files

    def words(self) -> list[str]:
        """The flags that were given a value, to be typed again."""
        words = [] if self.device == "cpu" else ["--device", self.device]
        for role, flags in self.by_role.items():
            for name, value in vars(flags).items():
                if value is not None and not isinstance(value, bool):
                    words += [f"--{_flag_name(role, name)}", str(value)]

        return words

    def classifier(self) -> "Classifier":
        """The model, with any stand-in that was named."""
        from depthguard.models.classifier import require_head
        from depthguard.models.stand_ins import with_stand_in

        classifier = self.model.description().load("model", self.device)
        require_head(classifier)

        return with_stand_in(classifier, self.named_stand_in())

    def remembered(
        self, stored: "StoredGuard", *, to_refit: bool = False
    ) -> tuple["Classifier", "Classifier | None"]:
        """A guard's model and witness. What these options leave out, the guard remembers."""
        from depthguard.guard.remembered import load_remembered
        from depthguard.models.stand_ins import with_stand_in

        record = stored.record
        load = functools.partial(
            load_remembered, guard_file=stored.path, device=self.device, to_refit=to_refit
        )
        classifier = with_stand_in(
            load(record.model, "model", given=self.model.description()), self.named_stand_in()
        )

        if record.witness is not None:
            return classifier, load(record.witness, "witness", given=self.witness.description())
        if self.witness.are_given and not to_refit:
            warn(f"{stored.path} was fitted without a witness, so the witness is not used")

        return classifier, self.named_witness() if to_refit else None

    def guard(self, path: Path) -> "Guard":
        from depthguard.api.guard import guard_of
        from depthguard.guard.file.stored import StoredGuard
        from depthguard.guard.matching import restore

        stored = StoredGuard(path)
        return guard_of(restore(stored, *self.remembered(stored)))

    def named_witness(self) -> "Classifier | None":
        return self.witness.description().load("witness", self.device) if self.witness.are_given else None

    def named_stand_in(self) -> "Classifier | None":
        return self.stand_in.description().load("stand-in", self.device) if self.stand_in.are_given else None


def takes_model(command: Callable[..., None]) -> Callable[..., None]:
    """Spread a command's first parameter, a ModelFlags, into its flags."""
    own = list(inspect.signature(command).parameters.values())[1:]
    groups = {role: dict(_parameters(role)) for role in _SOURCES}
    device = _parameter(
        "device", str, "cpu", typer.Option(metavar="NAME", help="cpu, cuda, cuda:1 and so on.")
    )
    parameters = [*own, device, *(parameter for group in groups.values() for parameter in group.values())]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        model, witness, stand_in = (
            Flags(**{name: arguments.pop(parameter.name) for name, parameter in group.items()})
            for group in groups.values()
        )
        command(ModelFlags(model, witness, stand_in, arguments.pop("device")), **arguments)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _parameters(role: str) -> Iterator[tuple[str, inspect.Parameter]]:
    """Under the name of its field of Flags."""
    for flag in fields(Flags):
        if role != "model" and flag.name in _READING:
            continue

        settings = dict(flag.metadata)
        if flag.name == "source":
            settings["help"] = _SOURCES[role]
        elif role != "model":
            settings["help"] = f"As --{flag.name}, for the {role}."

        name = _flag_name(role, flag.name)
        opposite = f"/--{_flag_name(role, 'logits')}" if flag.name == "probabilities" else ""
        option = typer.Option(f"--{name}{opposite}", **settings)

        yield flag.name, _parameter(name.replace("-", "_"), flag.type, flag.default, option)


def _parameter(name: str, kind: Any, default: Any, option: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


def _flag_name(role: str, name: str) -> str:
    if name == "source":
        return role

    return name if role == "model" else f"{role}-{name}"


def _numbers(text: str | None, name: str) -> tuple[float, ...] | None:
    from depthguard.models.options import channel_values

    if text is None:
        return None

    values: list[Any] = text.strip("()[] ").replace(",", " ").split()
    with suppress(ValueError, ZeroDivisionError):  # what stays text is refused below
        values = [specs.number(word) for word in values]

    return channel_values(values, name)


def _sides(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None

    words = re.split(r"\s*[x×,]\s*", text.strip().lower())
    if len(words) > 2 or not all(word.isdecimal() and int(word) > 0 for word in words):
        raise DepthguardError(f"--size {text}: give a side such as 224, or HEIGHTxWIDTH such as 224x320")

    return int(words[0]), int(words[-1])


def _function(source: str | None) -> Any:
    from depthguard.models.named_code import NamedFunction

    return None if source is None else NamedFunction(source.strip())


def _lines(path: Path | None) -> list[str] | None:
    if path is None:
        return None

    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise DepthguardError(f"{path} is not UTF-8 text: save it as UTF-8") from error

    names = [line.strip() for line in lines if line.strip()]
    for first in (0, 1):
        if len(names) > 1 and all(re.match(rf"{first + n}[\s:,;.]+\D", name) for n, name in enumerate(names)):
            raise DepthguardError(f"each line of {path} starts with its number: leave only the class's name")

    return names
