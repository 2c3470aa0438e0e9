"""What the library says when something is wrong with what it was given."""

import warnings
from importlib import import_module
from types import ModuleType


class DepthguardError(ValueError):
    """Bad input. The message is one line that names the cause and the fix.

    It is a ``ValueError``.

    Example:
        >>> try:
        ...     verdicts = guard.check(upload)
        ... except dg.DepthguardError as error:
        ...     print(f"not checked: {error}")
    """

    def __str__(self) -> str:
        return " ".join(super().__str__().splitlines())  # names from a user's file may hold line breaks


class DepthguardWarning(UserWarning):
    """The work went on, but its result may not mean what the caller expects.

    It is a ``UserWarning``.

    Example:
        Stop at the first one, such as a model whose accuracy is near chance:

        >>> warnings.simplefilter("error", dg.DepthguardWarning)
    """


def warn(message: str) -> None:
    warnings.warn(message, DepthguardWarning, stacklevel=3)


def first_line(error: BaseException) -> str:
    """Another library's error, cut to fit inside one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise DepthguardError(
            f"{module} cannot be imported ({first_line(error)}): install depthguard with its '{extra}' extra"
        ) from error
