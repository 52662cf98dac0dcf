"""The variables that override the config file."""

import contextlib
import json
import os
from types import NoneType, UnionType
from typing import Annotated, Any, get_args, get_origin

from consumer.config.section import Section
from consumer.config.settings import BaseStream, Config, stream_classes
from consumer.errors import Misconfigured


def variables() -> list[str]:
    """Kubernetes injects names such as CONSUMER_PORT. Only those with a double underscore are ours."""
    return sorted(name for name in os.environ if name.startswith("CONSUMER_") and "__" in name)


def environment() -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for variable in variables():
        path, table = variable.removeprefix("CONSUMER_").lower().split("__"), settings
        if path[0] not in Config.fields():
            raise Misconfigured(f"${variable} names no section of the config. Correct it or unset it.")
        for name in path[:-1]:
            if not isinstance(table := table.setdefault(name, {}), dict):
                raise Misconfigured(f"${variable} is inside a setting that another variable gives. Unset one of them.")
        table[path[-1]] = value_of(os.environ[variable], path)
    return settings


def value_of(text: str, path: list[str]) -> Any:
    """JSON for a setting that takes a table or a list. Anything else stays text, whatever it looks like."""
    if takes_several(dict[str, BaseStream] if path[0] == "defaults" else Config, path[path[0] == "defaults" :]):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(text), dict | list):
                return value
    return text


def takes_several(kind: Any, path: list[str]) -> bool:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated or NoneType in parts:
        return takes_several(parts[0], path)
    section = isinstance(kind, type) and issubclass(kind, Section)
    if not path:
        return section or origin in (dict, tuple, UnionType)
    if section:
        classes = stream_classes() if issubclass(kind, BaseStream) else [kind]
        return any(takes_several(field.type, path[1:]) for it in classes if (field := it.fields().get(path[0])))
    return origin is dict and takes_several(parts[1], path[1:])
