"""Writes a first config from what a server says of a key. The key itself stays where it is."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from consumer.net.network import Network
from consumer.sources import registry
from consumer.sources.descriptor import Asked, Table
from consumer.store.words import folded

NAME_CHARACTERS_MAX = 100


async def discover(source: str, network: Network, reach: Table, asked: Asked) -> dict[str, Table]:
    """The streams that the key can follow, by name."""
    descriptor, streams = registry.descriptor(source), dict[str, Table]()
    for words, table in await descriptor.discover(network, {"source": source} | reach, asked):
        name = unused_name("-".join(re.findall("[a-z0-9]+", folded(words))) or descriptor.view.name, streams)
        descriptor.settings().from_options(descriptor.settings().implied(name) | table)
        streams[name] = table
    return streams


def unused_name(wanted: str, taken: Mapping[str, object]) -> str:
    name = stem = wanted[:NAME_CHARACTERS_MAX]
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name


def as_toml(destination: str, section: str, streams: Mapping[str, Table], folder: Path) -> str:
    """For a config in `folder`, from which its relative paths start."""

    def value(it: Any) -> str:
        if isinstance(it, dict):
            return f"{{ {', '.join(pairs(it))} }}"
        if isinstance(it, list):
            return f"[{', '.join(map(value, it))}]"
        if isinstance(it, Path):  # not resolved: a mounted secret is a link whose target changes
            whole = it.expanduser().absolute()
            return value(str(whole.relative_to(folder) if whole.is_relative_to(folder) else whole))
        # TOML's escapes are JSON's, except that it takes no surrogate pair, and no bare DEL.
        return json.dumps(it, ensure_ascii=False).replace("\x7f", "\\u007f")

    def pairs(table: Table) -> list[str]:
        return [f"{name} = {value(it)}" for name, it in table.items() if it is not None]

    lines = ["# Written by `consumer init`. config.example.toml shows every setting.", "", "[destination]"]
    lines += pairs({"url": destination})
    for name, stream in streams.items():
        lines += ["", f"[{section}.{value(name) if '.' in name else name}]", *pairs(stream)]
    return "\n".join([*lines, ""])
