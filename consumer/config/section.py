"""Reads a table into a dataclass, by the types of its fields. No message here quotes a value: it may be a secret.

pydantic would do this too, but it takes 12 MB of a worker's 80.
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, NamedTuple, Self, dataclass_transform, get_args, get_origin

import msgspec

Place = tuple[str, ...]
MISSING, UNKNOWN = "is missing", "is not a setting"
WANTED = {str: "text in quotes", Path: "a path in quotes", int: "a whole number", float: "a number"}
TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class Mistakes(Exception):
    def __init__(self, found: list[tuple[Place, str]]) -> None:
        self.found = found


class ReadBy(NamedTuple):
    """In `Annotated`, it replaces the reading of the type. Any other function there checks the value once read."""

    function: Callable[[Any], Any]


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(dataclasses.field,))
@dataclasses.dataclass(frozen=True)
class Section:
    """Each subclass is a frozen dataclass."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    @classmethod
    def fields(cls) -> dict[str, dataclasses.Field[Any]]:
        return {it.name: it for it in dataclasses.fields(cls) if not it.name.startswith("_")}

    @classmethod
    def read(cls, table: Mapping[str, Any]) -> Self:
        known = cls.fields()
        found: list[tuple[Place, str]] = [((name,), UNKNOWN) for name in table if name not in known]
        found += [((name,), MISSING) for name, it in known.items() if name not in table and is_required(it)]
        given = {name: partial(read, it.type, table[name]) for name, it in known.items() if name in table}
        section = cls(**gathered(given, found))
        try:
            section.check()
        except ValueError as error:
            raise Mistakes([((), str(error))]) from None
        return section

    def check(self) -> None:
        """Raises a ValueError if its settings do not fit together."""


def is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is field.default_factory is dataclasses.MISSING


def gathered(readers: Mapping[str, Callable[[], Any]], found: list[tuple[Place, str]]) -> dict[str, Any]:
    """Tries them all, so that one run shows every mistake."""
    table = {}
    for name, reader in readers.items():
        try:
            table[name] = reader()
        except ValueError as error:
            found.append(((name,), str(error)))
        except Mistakes as inner:
            found += [((name, *place), said) for place, said in inner.found]
    if found:
        raise Mistakes(found)
    return table


def read(kind: Any, value: Any) -> Any:
    """Raises a ValueError about the value itself, or Mistakes about what it holds."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated and isinstance(parts[1], ReadBy):
        return parts[1].function(value)
    if origin is Annotated:
        value = read(parts[0], value)
        for check in parts[1:]:
            value = check(value)
        return value
    if NoneType in parts:
        return None if value is None else read(parts[0], value)
    if origin is Literal:
        if value not in parts:
            raise ValueError("must be " + " or ".join(f'"{it}"' for it in parts))
        return value
    if origin is tuple:
        if not isinstance(value, list | tuple):
            raise ValueError("must be a list in square brackets")
        return tuple(gathered({str(at): partial(read, parts[0], it) for at, it in enumerate(value)}, []).values())
    if origin is dict or issubclass(kind, Section):
        if not isinstance(value, dict):
            raise ValueError("must be a table")
        if origin is None:
            return kind.read(value)
        return gathered({name: partial(entry, parts[0], parts[1], name, it) for name, it in value.items()}, [])
    return value if kind is Any else single(kind, value)


def entry(name_kind: Any, kind: Any, name: str, value: Any) -> Any:
    read(name_kind, name)
    return read(kind, value)


def single(kind: type, value: Any) -> Any:
    """A number or a truth may come as text, as it does from a variable."""
    try:
        if kind is bool:
            return TRUTHS[str(value).lower()]
        if kind is Path:
            return Path(value)
        if isinstance(value, str):
            value.encode()  # a variable may hold bytes that are not UTF-8
        return msgspec.convert(value, kind, strict=False)
    except (KeyError, TypeError, ValueError, msgspec.ValidationError):
        raise ValueError(f"must be {WANTED.get(kind, 'true or false')}") from None
