"""``file.py:name`` and ``package.module:name``: the user's own code, which runs only when they name it."""

import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from depthguard.errors import DepthguardError, first_line


@contextmanager
def named_in_code(source: str, option: str, forms: str) -> Iterator[Any]:
    """The object of that name. Meanwhile the code finds its neighbours, as under ``python file.py``.

    A message names the ``option`` that gave ``source``, and the ``forms`` that it takes.
    """
    module, _, name = source.rpartition(":")
    if not module or not name.isidentifier():
        raise DepthguardError(f"cannot read the {option} source {source!r}: write {forms}")

    is_file = module.endswith(".py")
    if is_file and not Path(module).is_file():
        raise DepthguardError(f"the {option} file {module} does not exist: check the path in --{option}")

    folder = str(Path(module).resolve().parent if is_file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        namespace = _run(module, is_file)
        if name not in namespace:
            raise DepthguardError(f"{module} defines no {name!r}: check the name in --{option}")
        yield namespace[name]
    finally:
        sys.path.remove(folder)


class NamedFunction:
    """The function that ``--preprocess`` names. Another process gets it by that name, whatever it holds."""

    def __init__(self, source: str) -> None:
        with named_in_code(source, "preprocess", "file.py:function or package.module:function") as found:
            self._function = found
        if not callable(found) or isinstance(found, type):
            raise DepthguardError(f"{source} is not a function: name one that takes a PIL picture")

        self._source = source
        self.__name__ = getattr(found, "__name__", type(found).__name__)

    def __call__(self, picture: Any) -> Any:
        return self._function(picture)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return NamedFunction, (self._source,)


def _run(module: str, is_file: bool) -> dict[str, Any]:
    try:
        return runpy.run_path(module, run_name=Path(module).stem) if is_file else vars(import_module(module))
    except Exception as error:
        raise DepthguardError(
            f"{module} raised {type(error).__name__} ({first_line(error)}): check that Python can import it"
        ) from error
