import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
from pydantic import TypeAdapter, ValidationError

from consumer import registry
from consumer.base.files import mistake_in, new_file, require_absent
from consumer.base.selection import is_glob
from consumer.cli.jobs import run_job
from consumer.cli.terminal import config_option, json_option, key_options, print_json, say
from consumer.config import values
from consumer.errors import Blocked, Misconfigured
from consumer.net import Network
from consumer.registry import Asked, Table
from consumer.sources.qilbeedb.setup import first_group
from consumer.store.search import folded
from consumer.text import UNPRINTABLE

NAME_CHARACTERS_MAX = 100
GROUP_NAME = "agents"


async def find_streams(source: str, network: Network, connection: Table, asked: Asked) -> dict[str, Table]:
    """Returns the settings of each stream that the key can follow, by name."""
    descriptor, streams = registry.descriptor(source), dict[str, Table]()
    for words, table in await descriptor.discover(network, connection, asked):
        name = unused_name("-".join(re.findall("[a-z0-9]+", folded(words))) or descriptor.view.name, streams)
        descriptor.settings().from_options(descriptor.settings().implied(name) | table)
        streams[name] = table
    return streams


def unused_name(wanted: str, taken: Mapping[str, object]) -> str:
    """Returns the wanted name, with a number added if it is taken."""
    name = stem = wanted[:NAME_CHARACTERS_MAX]
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name


def as_toml(destination: str, section: str, streams: Mapping[str, Table], folder: Path) -> str:
    """Returns the text of a config that will be saved in `folder`. Paths inside that folder are made relative."""

    def value(it: Any) -> str:
        if isinstance(it, dict):
            return f"{{ {', '.join(pairs(it))} }}"
        if isinstance(it, list):
            return f"[{', '.join(map(value, it))}]"
        if isinstance(it, Path):  # It is not resolved, since a mounted secret is a link whose target changes.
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


@click.command()
@click.argument("url")
@config_option
@key_options
@click.option(
    "--source",
    type=click.Choice(list(registry.NAMES)),
    default=next(iter(registry.NAMES)),
    show_default=True,
    help="The kind of server.",
)
@click.option(
    "--project",
    "project_id",
    metavar="ID",
    multiple=True,
    help="Follow only this project. SteamCall needs this option.",
)
@click.option("--agent", "agent_id", metavar="ID", multiple=True, help="Follow only this agent.")
@click.option("--mission", "mission_id", metavar="ID", multiple=True, help="Follow only this mission.")
@click.option("--visibility", type=click.Choice(["shared", "private"]), help="Follow only scopes with this visibility.")
@click.option(
    "--name", metavar="NAME", help="The name of the single stream or of the group. Consumer ids are made from it."
)
@click.option(
    "--destination",
    metavar="URL",
    default="mirror.db",
    show_default=True,
    help="The path of a SQLite file, or a PostgreSQL URL.",
)
@click.option("--ca-file", type=Path, metavar="FILE", help="Trust the CA certificates in this file.")
@click.option("--client-cert-file", type=Path, metavar="FILE", help="Present this client certificate, in PEM format.")
@click.option(
    "--client-key-file",
    type=Path,
    metavar="FILE",
    help="The client certificate's private key, if it is in a separate file.",
)
@click.option(
    "--header", "headers", metavar="NAME=VALUE", multiple=True, help="Send this extra header. May be repeated."
)
@click.option(
    "--header-file",
    "header_files",
    metavar="NAME=FILE",
    multiple=True,
    help="Send an extra header whose secret value is in this file. May be repeated.",
)
@click.option("--proxy", metavar="URL", help="Connect through this HTTP proxy.")
@click.option(
    "--allow-plain-http", is_flag=True, help="Allow an http:// URL on another host. The key is then sent unencrypted."
)
@json_option
def init(
    url: str,
    path: Path,
    key_file: Path | None,
    key_env: str | None,
    source: str,
    name: str | None,
    destination: str,
    ca_file: Path | None,
    client_cert_file: Path | None,
    client_key_file: Path | None,
    headers: tuple[str, ...],
    header_files: tuple[str, ...],
    proxy: str | None,
    allow_plain_http: bool,
    as_json: bool,
    visibility: str | None,
    **ids: tuple[str, ...],
) -> None:
    """Write a config with a stream for each scope that a key may read on the server at URL.

    It never overwrites a file, and never copies the key into the config. If --project, --agent or --mission is a glob
    or is repeated, it writes a group instead. If you name no key, the key is read from $QILBEE_API_KEY or
    $STEAMCALL_API_KEY.

    \b
    Example: consumer init https://qilbee.example:7474 --key-file api.key
    """
    require_absent(path)
    grouped = any(len(set(given)) > 1 or any(map(is_glob, given)) for given in ids.values())
    require_usable(name, values.GroupName if grouped else values.Name, destination)
    scope: Table = {field: list(it) if len(set(it)) > 1 else next(iter(it), None) for field, it in ids.items()}
    scope["visibility"] = visibility
    variable = registry.descriptor(source).settings().model_fields["api_key_env"].default
    if not (key_file or key_env or os.environ.get(variable, "").strip()):
        raise Misconfigured(f"${variable} is not set. Put the key in it, or name its file with --key-file.")
    given: Table = {
        "allow_plain_http": allow_plain_http,
        "ca_file": ca_file,
        "proxy": proxy,
        "api_key_file": key_file,
        "api_key_env": key_env,
        "client_cert_file": client_cert_file,
        "client_key_file": client_key_file,
        "headers": by_name("--header", headers, str),
        "header_files": by_name("--header-file", header_files, Path),
    }
    connection = {"source": source, "url": url} | {setting: value for setting, value in given.items() if value}

    async def job(network: Network) -> tuple[dict[str, Table], bool]:
        """Returns the tables to write, and whether a worker can find its streams without `consumer discover`."""
        try:
            if not grouped:
                return await find_streams(source, network, connection, scope), True
            globs = {field: it for field, it in scope.items() if it is not None}
            if source != "qilbeedb":
                raise Misconfigured(
                    "This source has no scopes to make a group of. Give each option once, with no glob."
                )
            table, found = await first_group(network, connection, globs)
            return {GROUP_NAME: table}, found
        except Blocked as blocked:  # Its usual advice would need a config.
            raise Misconfigured(f"{blocked.message} Check the URL, the key and --source.") from None

    streams, complete = run_job(job)
    if name is not None:
        if len(streams) > 1:
            raise Misconfigured(f"--name fits one stream, and there are {len(streams)}. Add --project and --agent.")
        streams = dict.fromkeys([name], *streams.values())
    section = "groups" if grouped else "streams"
    with new_file(path) as file:
        file.write(as_toml(destination, section, streams, path.absolute().parent))
    if as_json:
        print_json({"config": str(path), "streams": []} | {section: [*streams]})
    else:
        say(f"Wrote {path}, for{' the group' * grouped}: {', '.join(streams)}.")
        first = "consumer doctor" if complete else "consumer discover --key-file admin.key"
        say(f"Next: run `{first}`, then `consumer run`.")


def by_name(option: str, pairs: tuple[str, ...], kind: type[str | Path]) -> Table:
    """Parses the NAME=VALUE pairs of a repeated option."""
    table = {name: kind(value) for name, equals, value in (pair.partition("=") for pair in pairs) if equals}
    if len(table) < len(pairs):
        raise Misconfigured(f"Each {option} must start with a name of its own and '='. Nothing was written.")
    return table


def require_usable(name: str | None, kind: Any, destination: str) -> None:
    """Raises unless --destination and --name are valid, so that this is known before the server is contacted."""
    if not destination.strip() or UNPRINTABLE.search(destination):
        raise Misconfigured("--destination must be the path of a SQLite file, or a postgresql:// URL.")
    if mistake := mistake_in(destination):
        raise Misconfigured(mistake)
    try:
        TypeAdapter(kind | None).validate_python(name)
    except ValidationError as error:
        raise Misconfigured(f"--name {error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None
