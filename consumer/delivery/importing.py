"""Finds a handler or a sink, and refuses one that could never work."""

import contextlib
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from consumer.base.text import listed
from consumer.delivery.sinks import Sink
from consumer.errors import Misconfigured
from consumer.model import Batch, Db

Apply = Callable[[Batch, Db], object]
WANTED = "Write it as a plain `def apply(batch, db)`."


def import_handler(name: str, folder: Path) -> Apply:
    return checked(imported("handler", name, folder), name)


def import_sink(name: str, folder: Path, options: Mapping[str, object]) -> Callable[[], Sink]:
    """A class, or a function that returns a sink, with its options bound. It is not called yet."""
    found = imported("sink", name, folder)
    if not callable(found):
        raise Misconfigured(f"The sink {name} is not a class. Name a class, or a function that returns a sink.")
    if inspect.isclass(found):
        require_sink(found, name)
    try:
        with contextlib.suppress(ValueError):  # one written in C may have no signature
            inspect.signature(found, follow_wrapped=False).bind(**options)
    except TypeError as error:
        given = listed(options)
        raise Misconfigured(
            f"The sink {name} cannot be made with its options ({given}): {error}. Correct them."
        ) from None
    return partial(found, **options)


def require_sink(sink: object, name: str) -> None:
    for method in ("position", "write", "sweep"):
        found = getattr(sink, method, None)
        if not callable(found) or inspect.iscoroutinefunction(found) or inspect.isgeneratorfunction(found):
            raise Misconfigured(f"The sink {name} needs a plain `def {method}`, with no async and no yield. Add it.")


def imported(what: str, name: str, folder: Path) -> object:
    """`name` is "module:function". The folder is searched last, so that no file in it can shadow a library."""
    module_name, _, function_name = name.partition(":")
    if module_name.endswith(".py"):
        right = f"{module_name.removesuffix('.py')}:{function_name}"
        raise Misconfigured(f'A {what} names a module, not a file. Drop the .py: {what} = "{right}".')
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()  # on a reload, the file may be new
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise Misconfigured(
                f"Cannot import the {what} {name}: there is no module {error.name}. Install it, or put it in {folder}."
            ) from None
        raise Misconfigured(
            f"Cannot import the {what} {name}: {type(error).__name__}{place_of(error)}: {error}. Correct its module."
        ) from None
    if not hasattr(module, function_name):
        found = getattr(module, "__file__", None) or module_name
        raise Misconfigured(f"Cannot find the {what} {name}: {found} has no {function_name}. Correct the name.")
    return getattr(module, function_name)


def checked(function: object, name: str) -> Apply:
    if not callable(function):
        raise Misconfigured(f"The handler {name} is not a function. {WANTED}")
    for called in (function, type(function).__call__):
        if inspect.iscoroutinefunction(called) or inspect.isasyncgenfunction(called):
            raise Misconfigured(f"The handler {name} is async, but it runs inside a transaction. {WANTED}")
        if inspect.isgeneratorfunction(called):
            raise Misconfigured(f"The handler {name} is a generator, so calling it would do nothing. {WANTED}")
    try:
        inspect.signature(function, follow_wrapped=False).bind("batch", "db")
    except (TypeError, ValueError):
        raise Misconfigured(f"The handler {name} does not take the two arguments batch and db. {WANTED}") from None
    return function


def place_of(error: BaseException) -> str:
    """The outermost line of the user's that led to it."""
    ours = tuple(str(Path(file).parent) + "/" for file in (importlib.__file__, Path(__file__).parent))
    for frame in traceback.extract_tb(error.__traceback__):
        if not frame.filename.startswith(("<", *ours)) and Path(frame.filename).name != "contextlib.py":
            return f" at {Path(frame.filename).name}:{frame.lineno}"
    return ""
