import os
from pathlib import Path
from typing import Any

import click
from pydantic import TypeAdapter, ValidationError

from consumer.app import assembly
from consumer.base.files import new_file, require_absent
from consumer.base.globs import is_glob
from consumer.base.location import mistake_in
from consumer.base.runtime import Threads
from consumer.base.text import UNPRINTABLE
from consumer.cli import first_config
from consumer.cli.jobs import run_job
from consumer.cli.options import config_option, json_option, key_options
from consumer.cli.output import print_json, say
from consumer.config import values
from consumer.errors import Blocked, Misconfigured
from consumer.sources import registry
from consumer.sources.descriptor import Table

GROUP_NAME = "agents"


@click.command()
@click.argument("url")
@config_option
@key_options
@click.option(
    "--source", type=click.Choice(list(registry.NAMES)), default=next(iter(registry.NAMES)), show_default=True
)
@click.option("--project", "project_id", metavar="ID", multiple=True, help="Only this project. SteamCall needs it.")
@click.option("--agent", "agent_id", metavar="ID", multiple=True, help="Only this agent.")
@click.option("--mission", "mission_id", metavar="ID", multiple=True, help="Only this mission.")
@click.option("--visibility", type=click.Choice(["shared", "private"]), help="Only this visibility.")
@click.option("--name", metavar="NAME", help="For a single stream or a group: its name, and so its consumer ids.")
@click.option("--destination", metavar="URL", default="mirror.db", show_default=True, help="SQLite or PostgreSQL.")
@click.option("--ca-file", type=Path, metavar="FILE", help="The certificates of a private CA.")
@click.option("--client-cert-file", type=Path, metavar="FILE", help="A certificate to present, in PEM.")
@click.option("--client-key-file", type=Path, metavar="FILE", help="Its key, if that is in another file.")
@click.option("--header", "headers", metavar="NAME=VALUE", multiple=True, help="An extra header. May be repeated.")
@click.option("--header-file", "header_files", metavar="NAME=FILE", multiple=True, help="One whose value is secret.")
@click.option("--proxy", metavar="URL", help="An HTTP proxy to go through.")
@click.option("--allow-plain-http", is_flag=True, help="Send the key unencrypted, even off loopback.")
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
    """Write a config with a stream for each scope of a key. It never overwrites a file, or copies the key.

    A glob or several ids for --project, --agent or --mission make it a group instead.
    With no key named, it is read from $QILBEE_API_KEY or $STEAMCALL_API_KEY.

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
    given: Table = {"url": url, "allow_plain_http": allow_plain_http, "ca_file": ca_file, "proxy": proxy}
    given |= {"api_key_file": key_file, "api_key_env": key_env}
    given |= {"client_cert_file": client_cert_file, "client_key_file": client_key_file}
    given |= {
        "headers": by_name("--header", headers, str),
        "header_files": by_name("--header-file", header_files, Path),
    }
    reach = {"url": url} | {setting: value for setting, value in given.items() if value}

    async def job(runtime: Threads) -> tuple[dict[str, Table], bool]:
        """The tables, and whether a worker needs nothing more to find its streams."""
        network = assembly.network_on(runtime)
        try:
            if not grouped:
                return await first_config.discover(source, network, reach, scope), True
            globs = {field: it for field, it in scope.items() if it is not None}
            table, found = await registry.descriptor(source).first_group(network, {"source": source} | reach, globs)
            return {GROUP_NAME: table}, found
        except Blocked as blocked:  # the usual advice needs a config
            raise Misconfigured(f"{blocked.message} Check the URL, the key and --source.") from None

    streams, complete = run_job("", job)
    if name is not None:
        if len(streams) > 1:
            raise Misconfigured(f"--name fits one stream, and there are {len(streams)}. Add --project and --agent.")
        streams = dict.fromkeys([name], *streams.values())
    section = "groups" if grouped else "streams"
    with new_file(path) as file:
        file.write(first_config.as_toml(destination, section, streams, path.absolute().parent))
    if as_json:
        print_json({"config": str(path), "streams": []} | {section: [*streams]})
    else:
        say(f"Wrote {path}, for{' the group' * grouped}: {', '.join(streams)}.")
        first = "consumer doctor" if complete else "consumer discover --key-file admin.key"
        say(f"Next: run `{first}`, then `consumer run`.")


def by_name(option: str, pairs: tuple[str, ...], kind: type[str | Path]) -> Table:
    table = {name: kind(value) for name, equals, value in (pair.partition("=") for pair in pairs) if equals}
    if len(table) < len(pairs):
        raise Misconfigured(f"Each {option} must start with a name of its own and '='. Nothing was written.")
    return table


def require_usable(name: str | None, kind: Any, destination: str) -> None:
    if not destination.strip() or UNPRINTABLE.search(destination):
        raise Misconfigured("--destination must be the path of a SQLite file, or a postgresql:// URL.")
    if mistake := mistake_in(destination):
        raise Misconfigured(mistake)
    try:
        TypeAdapter(kind | None).validate_python(name)
    except ValidationError as error:
        raise Misconfigured(f"--name {error.errors()[0]['msg'].removeprefix('Value error, ')}.") from None
