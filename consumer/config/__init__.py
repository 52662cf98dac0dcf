"""Reads the config file, applies the environment's overrides, and explains any mistakes in them.

`settings` says what a config holds.
"""

import operator
import os
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from types import GenericAlias
from typing import Any

from pydantic import ValidationError, create_model
from pydantic_core import ErrorDetails

from consumer import registry
from consumer.base.files import read_text
from consumer.config.settings import BaseGroup, BaseStream, Config, Remote, Section, SinkSettings, WebhookSettings
from consumer.errors import Misconfigured

__all__ = ["BaseGroup", "BaseStream", "Config", "Remote", "SinkSettings", "WebhookSettings", "from_dict", "load"]

CONFIG_BYTES_MAX = 2**20
MISTAKES_SHOWN = 10
# tomllib takes quadratic time and memory over the parts of a dotted name.
LONG_DOTTED_NAME = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")
ALTERNATIVES = ({"url", "url_file"}, {"api_key_file", "api_key_env"})


def load(path: Path) -> Config:
    """Reads and validates the config at this path. Raises `Misconfigured` with its mistakes."""
    if not os.path.lexists(path):
        raise Misconfigured(
            f"There is no config at {path}. Name one with --config or $CONSUMER_CONFIG, "
            "or see how to write one with `consumer init --help`."
        )
    text = read_text(path, "config", CONFIG_BYTES_MAX)
    too_deep = Misconfigured(f"{path} is nested too deeply. No setting is more than four levels down.")
    if LONG_DOTTED_NAME.search(text):
        raise too_deep
    try:
        settings = overlaid(tomllib.loads(text), settings_from_environment())
    except ValueError as error:
        raise Misconfigured(f"{path} is not valid TOML: {error}. {toml_advice(text, error)}") from None
    except RecursionError:
        raise too_deep from None
    return validated(settings, str(path), path.absolute().parent, config_variables())


def from_dict(settings: Mapping[str, Any]) -> Config:
    """Makes a config from the settings that an application passes.

    No variable overrides them, and relative paths start at the working folder.
    """
    return validated(dict(settings), "passed to Worker", Path.cwd(), [])


def validated(settings: dict[str, Any], name: str, folder: Path, overriding: list[str]) -> Config:
    """Returns the config for these settings. `name` and the `overriding` variables are for the error's message."""
    settings = with_defaults(settings)
    # A misspelt section is reported alone, since the mistakes that follow from it could crowd it out.
    if unknown := {str(key) for key in settings} - set(Config.model_fields):
        raise Misconfigured(f"Correct the config {name}: {unknown_setting((min(unknown),))}")
    try:
        return Config.model_validate(settings, context=folder)
    except ValidationError as error:
        mistakes = dict.fromkeys(describe_mistake(mistake) for mistake in error.errors()[:MISTAKES_SHOWN])
        overrides = [f"These variables override it: {', '.join(overriding)}."] if overriding else []
        raise Misconfigured("\n  ".join([f"Correct the config {name}:", *mistakes, *overrides])) from None


def toml_advice(text: str, error: ValueError) -> str:
    """Returns the advice for a syntax error.

    It looks for the odd spaces and quotes that come with text pasted from a web page, since they are hard to see.
    """
    line = re.search(r"\(at line (\d+),", str(error))
    if line and (odd := re.search("[\xa0\u200b\u2018\u2019\u201c\u201d]", text.split("\n")[int(line[1]) - 1])):
        return f"That line holds a {unicodedata.name(odd[0]).lower()}: type it again with plain spaces and quotes."
    return "Correct that line."


def config_variables() -> list[str]:
    """Returns the names of the environment variables that override settings.

    Only names with a double underscore count, because Kubernetes injects others, such as CONSUMER_PORT.
    """
    return sorted(name for name in os.environ if name.startswith("CONSUMER_") and "__" in name)


def settings_from_environment() -> dict[str, Any]:
    """Returns the settings that environment variables give, as nested tables."""
    if not config_variables():
        return {}
    from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError  # It is slow to import.

    # A variable is text or JSON by its setting's type, so the parser must know every source's settings.
    tables: Any = GenericAlias(dict, (str, reduce(operator.or_, stream_classes())))
    bases: Any = (Config, BaseSettings)
    source = EnvSettingsSource(
        create_model("Typed", __base__=bases, streams=(tables, {}), groups=(tables, {})),
        env_prefix="CONSUMER_",
        env_nested_delimiter="__",
    )
    source.env_vars = {name.lower(): os.environ[name] for name in config_variables()}
    for name in config_variables():
        if name.removeprefix("CONSUMER_").partition("__")[0].lower() not in Config.model_fields:
            raise Misconfigured(f"${name} names no section of the config. Correct it or unset it.")
    try:
        return source()
    except SettingsError as error:
        raise Misconfigured(f"A CONSUMER_ variable is malformed: {error}. Correct it or unset it.") from None


def stream_classes() -> list[type[Section]]:
    """Returns the settings classes of every source's streams and groups."""
    streams = [registry.descriptor(name).settings() for name in registry.NAMES]
    return [*streams, *filter(None, (it.group_class() for it in streams))]


def as_variable(name: str) -> str:
    return name.upper().replace("-", "_").replace(".", "_")


def overlaid(under: Any, over: Any) -> Any:
    """Merges two tables. Where both have a setting, `over` wins.

    A variable's name cannot hold `search-cache`, so `SEARCH_CACHE` matches that table too.
    """
    if not (isinstance(under, Mapping) and isinstance(over, Mapping)):
        return over
    spelling = {as_variable(name): name for name in under}
    replaced = {name for pair in ALTERNATIVES if pair & over.keys() for name in pair}
    merged = {name: value for name, value in under.items() if name not in replaced}
    for name, value in over.items():
        name = name if name in under or not isinstance(value, Mapping) else spelling.get(as_variable(name), name)
        merged[name] = overlaid(under.get(name), value)
    return merged


def with_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings with `[defaults.SOURCE]` applied to each stream and group of that source."""
    defaults, streams, groups = (settings.get(name, {}) for name in ("defaults", "streams", "groups"))
    if not all(isinstance(it, dict) for it in (defaults, streams, groups)):
        return settings
    for source, inherited in defaults.items():
        if source not in registry.NAMES:
            raise Misconfigured(f"In defaults.{source[:200]}, the name after the dot must be {source_names()}.")
        known = registry.descriptor(source).settings().model_fields
        if not isinstance(inherited, dict):
            raise Misconfigured(f"defaults.{source} must be a table. Put its settings under [defaults.{source}].")
        if unknown := set(inherited) - set(known):
            raise Misconfigured(unknown_setting(("defaults", source, min(unknown))))
    return settings | {
        "streams": {name: with_inherited(name, own, defaults) for name, own in streams.items()},
        "groups": {name: with_inherited(None, own, defaults) for name, own in groups.items()},
    }


def with_inherited(name: str | None, own: Any, defaults: dict[str, Any]) -> Any:
    """Returns a stream's table with its defaults.

    `name` is None for a group, which ignores the defaults that only a stream can have.
    """
    if not isinstance(own, dict) or (source := str(own.get("source"))) not in registry.NAMES:
        return own
    stream, inherited = registry.descriptor(source).settings(), defaults.get(source, {})
    if name is not None:
        return stream.implied(name) | overlaid(inherited, own)
    known = (stream.group_class() or stream).model_fields
    return overlaid({key: inherited[key] for key in known if key in inherited}, own)


def source_names() -> str:
    return " or ".join(f'"{name}"' for name in registry.NAMES)


def describe_mistake(mistake: ErrorDetails) -> str:
    """Turns one of pydantic's errors into a sentence that names the setting."""
    place = tuple(str(part)[:200] for part in mistake["loc"] if part != "[key]")
    if mistake["type"] == "extra_forbidden":
        return unknown_setting(place)
    if mistake["type"] == "missing":
        return f"{'.'.join(place)} is missing. Add it: config.example.toml shows how."
    if mistake["type"] == "unknown_source":
        return f"{'.'.join(place)}.source must be {source_names()}."
    if mistake["type"] == "tuple_type":
        return f'{".".join(place)} must be a list. Put it in brackets: {place[-1]} = ["..."].'
    return f"{'.'.join(place) or 'config'}: {mistake['msg'].removeprefix('Value error, ')}."


def unknown_setting(place: tuple[str, ...]) -> str:
    """Returns the message for a setting that does not exist here, with the likeliest correction."""
    variable = "CONSUMER_" + "__".join(map(as_variable, place))
    shown = f"${variable}" if variable in os.environ else ".".join(place)[:400]
    if place[-1] in ("api_key", "key", "token", "secret"):
        return f"{shown} is not a setting. A secret goes in a file of its own: see api_key_file and secret_file."
    known, sections = set(Config.model_fields), [*stream_classes(), *Section.__subclasses__()]
    for section in sections:
        sections.extend(section.__subclasses__())
        known.update(field.alias or name for name, field in section.model_fields.items())
    if len(place) == 1 and f"{place[0]}s" in Config.model_fields:  # Such as [sink.NAME] for [sinks.NAME].
        known.discard(place[0])
    if place[-1] in known:
        return f"{shown} does not belong in that section. Move it or remove it."
    close = get_close_matches(place[-1].lower(), sorted(known), 1)
    return f"{shown} is not a setting. " + (f"Did you mean {close[0]}?" if close else "Remove it.")
