"""Imports a user's handler or sink, and calls a handler inside the mirror's transaction."""

import contextlib
import importlib
import inspect
import logging
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from consumer.base import selection
from consumer.base.logs import log
from consumer.config import Config
from consumer.delivery.sinks import Sink
from consumer.errors import Misconfigured, NoStream, Retry, Retryable
from consumer.model import Batch, Change, Db, Record, Removal
from consumer.reasons import Reason
from consumer.store.database import Sql
from consumer.store.guard import REFUSED, Outage
from consumer.text import listed

Apply = Callable[[Batch, Db], object]
WANTED = "Write it as a plain `def apply(batch, db)`."


def import_handler(name: str, folder: Path) -> Apply:
    return checked(imported("handler", name, folder), name)


def import_sink(name: str, folder: Path, options: Mapping[str, object]) -> Callable[[], Sink]:
    """Returns a user's class, or function that makes a sink, with its options bound. It is not called yet."""
    found = imported("sink", name, folder)
    if not callable(found):
        raise Misconfigured(f"The sink {name} is not a class. Name a class, or a function that returns a sink.")
    if inspect.isclass(found):
        require_sink(found, name)
    try:
        with contextlib.suppress(ValueError):  # A class written in C may have no signature.
            inspect.signature(found, follow_wrapped=False).bind(**options)
    except TypeError as error:
        given = listed(options)
        raise Misconfigured(
            f"The sink {name} cannot be made with its options ({given}): {error}. Correct them."
        ) from None
    return partial(found, **options)


def require_sink(sink: object, name: str) -> None:
    """Raises unless a sink, or its class, has the three methods as plain functions."""
    for method in ("position", "write", "sweep"):
        found = getattr(sink, method, None)
        if not callable(found) or inspect.iscoroutinefunction(found) or inspect.isgeneratorfunction(found):
            raise Misconfigured(f"The sink {name} needs a plain `def {method}`, with no async and no yield. Add it.")


def imported(what: str, name: str, folder: Path) -> object:
    """Imports "module:function". The folder is searched last, so that no file in it can shadow a library."""
    module_name, _, function_name = name.partition(":")
    if module_name.endswith(".py"):
        right = f"{module_name.removesuffix('.py')}:{function_name}"
        raise Misconfigured(f'A {what} names a module, not a file. Drop the .py: {what} = "{right}".')
    if module_name not in sys.modules and str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()  # On a reload, the file may be new.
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
    found, own = getattr(module, "__file__", None) or module_name, folder / f"{module_name}.py"
    # Another worker in this process may have imported a module of that name from beside its own config.
    if own.exists() and Path(found).resolve() != own.resolve() and str(Path(found).parent) not in sys.path:
        raise Misconfigured(f"Cannot import the {what} {name} from {folder}: this process has {found}. Rename one.")
    if not hasattr(module, function_name):
        raise Misconfigured(f"Cannot find the {what} {name}: {found} has no {function_name}. Correct the name.")
    return getattr(module, function_name)


def checked(function: object, name: str) -> Apply:
    """Returns the function if it can be a handler, and otherwise raises."""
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
    """Returns " at FILE:LINE" for the outermost line of the user's code in a traceback, or nothing if it has none."""
    ours = tuple(str(Path(file).parent) + "/" for file in (importlib.__file__, Path(__file__).parent))
    for frame in traceback.extract_tb(error.__traceback__):
        if not frame.filename.startswith(("<", *ours)) and Path(frame.filename).name != "contextlib.py":
            return f" at {Path(frame.filename).name}:{frame.lineno}"
    return ""


class Handler:
    """A user's handler, with the name under which the mirror knows it."""

    def __init__(self, name: str, function: Apply) -> None:
        self.name, self._function = name, function

    def apply(self, sql: Sql, batch: Batch) -> None:
        """Calls the handler, and turns whatever it raises into an error that the engine can act on."""
        try:
            call(self._function, sql, batch)
        except Outage as outage:
            raise outage.error from None
        except Retry as retry:
            asked = f"The handler {self.name} raised Retry{place_of(retry)}, so it will get the same batch again."
            raise Retryable(asked, advice="bring back what the handler depends on", retry_after=retry.after) from None
        except BaseException as error:  # This catches `sys.exit()` too.
            # The error's text may quote a record or a secret, so it is left out.
            said = f"The handler {self.name} raised {type(error).__name__}{place_of(error)}."
            named: list[Record | Removal | Change] = [*batch.puts, *batch.removals, *batch.changes]
            ids = list(dict.fromkeys(it.record_id for it in named))
            logged = f"{said} The batch's records: {listed(ids)}."
            if REFUSED in getattr(error, "__notes__", ()):
                logged += f" {REFUSED}"
            # It is logged as critical because commands log nothing of a lower level.
            log(logging.CRITICAL, "handler_failed", logged, trace=True, stream=batch.stream, record_ids=ids)
            raise Retryable(
                f"{said} Its traceback is in the log.", halt_as=Reason.HANDLER_FAILED, retry_after=1
            ) from None


def handler_of(config: Config, stream: str) -> Handler | None:
    """Returns the first handler that an application has passed for the stream, or else the one in its settings."""
    passed: list[Handler] = [it for pattern, it in config.handlers.items() if selection.matching([stream], pattern)]
    name = config.stream(stream).handler
    return passed[0] if passed else Handler(name, import_handler(name, config.folder)) if name else None


def pass_handlers(config: Config, functions: Mapping[str, Apply]) -> None:
    """Adds an application's own functions to its config, each for the streams that match a glob."""
    for pattern, function in functions.items():
        if not selection.could_match(pattern, config.streams, config.groups):
            known = listed([*config.streams, *(f"{group}.*" for group in config.groups)])
            raise NoStream(f"handlers has {pattern!r}, which matches no stream. The config has: {known}.")
        config.handlers[pattern] = Handler(name := name_of(function), checked(function, name))


def name_of(function: object) -> str:
    """Returns "module:function". A script counts as the module of its file, so that commands can import it too."""
    named: Any = function.func if isinstance(function, partial) else function
    named = named if hasattr(named, "__name__") else type(named)
    module = getattr(named, "__module__", None)
    if module == "__main__" and (file := getattr(script := sys.modules[module], "__file__", None)):
        module = script.__spec__.name if script.__spec__ else Path(file).stem
    return f"{module}:{named.__name__.strip('<>')}"


def call(function: Apply, sql: Sql, batch: Batch) -> None:
    """Calls a handler with a guarded database, and with copies of the batch's lists, which it is free to change."""
    own = replace(batch, puts=list(batch.puts), removals=list(batch.removals))
    with sql.handler_db() as db:
        result = function(own, db)
        if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
            if inspect.iscoroutine(result):
                result.close()
            raise TypeError(f"The handler returned work that it had not done. {WANTED}")
