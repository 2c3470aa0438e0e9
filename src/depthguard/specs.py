"""``name[:key=value,...]``, the text that selects an attack or a detector.

The options of an attack or detector are the keyword-only parameters of its function. Their annotations
say how to read and check a value, so an option is declared in one place.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from depthguard.errors import DepthguardError

T = TypeVar("T")


@dataclass(frozen=True)
class Reader:
    """Turns an option's text into a value, and raises ValueError unless it is what ``expects`` says."""

    expects: str
    convert: Callable[[str], Any]
    accepts: Callable[[Any], bool] = lambda _: True

    def __call__(self, text: str) -> Any:
        value = self.convert(text)
        if not self.accepts(value):
            raise ValueError(text)
        return value


def number(text: str) -> float:
    """A finite decimal, or a fraction such as ``8/255``."""
    top, slash, bottom = text.partition("/")
    value = float(top) / float(bottom) if slash else float(top)
    if not math.isfinite(value):
        raise ValueError(text)
    return value


def _choice(values: Mapping[str, Any], expects: str | None = None) -> Reader:
    return Reader(expects or "one of " + ", ".join(values), lambda text: values[text.lower()])


POSITIVE = Reader("a number above 0, such as 0.5 or 8/255", number, lambda value: value > 0)
_NORMS = {prefix + name: float(name) for name in ("1", "2", "inf") for prefix in ("", "l")}
_SWITCH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}

Positive = Annotated[float, POSITIVE]
NonNegative = Annotated[float, Reader("a number from 0 up", number, lambda value: value >= 0)]
Share = Annotated[float, Reader("a number from 0 to 1", number, lambda value: 0 <= value <= 1)]
Count = Annotated[int, Reader("a whole number from 1 up", int, lambda value: value >= 1)]
Index = Annotated[int, Reader("a whole number from 0 up", int, lambda value: value >= 0)]
Norm = Annotated[float, _choice(_NORMS, "1, 2 or inf")]
Names = Annotated[
    tuple[str, ...],
    Reader("names joined by +", lambda text: tuple(dict.fromkeys(map(str.strip, text.split("+")))), all),
]


def split(spec: str) -> tuple[str, dict[str, str]]:
    """The name in a spec, and its options as text."""
    if not isinstance(spec, str):
        raise DepthguardError(f"a spec is text of the form name:key=value,...; got {type(spec).__name__}")
    name, _, rest = spec.partition(":")
    options: dict[str, str] = {}
    for item in filter(str.strip, rest.split(",")):
        key, equals, value = map(str.strip, item.partition("="))
        key = key.lower().replace("-", "_")
        if not (key and equals and value):
            raise DepthguardError(f"cannot read {item.strip()!r} in {spec!r}: write options as key=value")
        if key in options:
            raise DepthguardError(f"{spec!r} sets {key} twice: keep one")
        options[key] = value
    return name.strip().lower(), options


def lookup(name: str, registry: Mapping[str, T], kind: str) -> T:
    if name not in registry:
        raise DepthguardError(f"unknown {kind} {name!r}: choose from {', '.join(registry)}")
    return registry[name]


def bind(name: str, options: Mapping[str, str], function: Callable[..., Any]) -> dict[str, Any]:
    """Every keyword-only argument of ``function``: read from ``options``, or else its default."""
    parameters = inspect.signature(function).parameters.values()
    values = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    hints = get_type_hints(function, include_extras=True)
    for key, text in options.items():
        if key not in values:
            known = "its options are " + ", ".join(values) if values else "it takes none"
            raise DepthguardError(f"{name} has no option {key!r}: {known}")
        reader = _reader(hints[key])
        try:
            values[key] = reader(text)
        except (ValueError, KeyError, ZeroDivisionError):
            raise DepthguardError(f"{name}: {key}={text} is not valid; give {reader.expects}") from None
    for key, value in values.items():
        if value is inspect.Parameter.empty:
            raise DepthguardError(f"{name} needs the option {key}: write {name}:{key}=...")
    return values


def _reader(hint: Any) -> Reader:
    if hint is bool:
        return _choice(_SWITCH, "true or false")
    if hint is str:
        return Reader("text", str)
    if get_origin(hint) is Annotated:
        return get_args(hint)[1]
    if get_origin(hint) is Literal:
        return _choice({value: value for value in get_args(hint)})
    (required,) = (option for option in get_args(hint) if option is not type(None))
    return _reader(required)
