import contextlib
from pathlib import Path
from typing import Any

import click

from consumer import registry
from consumer.app import load
from consumer.base.selection import is_glob, matching
from consumer.cli.jobs import explained, not_applicable
from consumer.cli.terminal import config_option, json_option, parse_time, print_json, print_table, say, stream_argument
from consumer.errors import Misconfigured
from consumer.reader import HITS_MAX, Hit, Mirror, Stale
from consumer.store import database_of, streams


def pairs(ctx: click.Context, _: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    found = dict(pair.split("=", 1) for pair in given if "=" in pair)
    if len(found) < len(set(given)):
        raise click.BadParameter("must be KEY=VALUE, with one value for each key.")
    return found


@click.command()
@stream_argument
@click.argument("text", default="")
@config_option
@click.option("--tag", "tags", metavar="TAG", multiple=True, help="Find only records with this tag. May be repeated.")
@click.option("--type", "kind", metavar="TYPE", help="Find only records of this episode type.")
@click.option(
    "--any", "any_term", is_flag=True, help="Find the records that hold any of the words. This suits questions."
)
@click.option(
    "--since", metavar="TIME", callback=parse_time, help="Find only records with this event time or a later one."
)
@click.option("--until", metavar="TIME", callback=parse_time, help="Find only records with an event time before this.")
@click.option(
    "--where",
    metavar="KEY=VALUE",
    multiple=True,
    callback=pairs,
    help="Find only records with this metadata. May be repeated.",
)
@click.option("--private", is_flag=True, help="Let a glob match private streams too.")
@click.option(
    "--limit", type=click.IntRange(1, HITS_MAX), default=20, show_default=True, help="The most records to show."
)
@click.option("--allow-stale", is_flag=True, help="Search a halted or blocked stream too.")
@click.option(
    "--verified-within",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="Refuse to search a stream that was last verified longer ago than this.",
)
@json_option
def search(
    name: str,
    text: str,
    path: Path,
    any_term: bool,
    limit: int,
    private: bool,
    allow_stale: bool,
    verified_within: float | None,
    as_json: bool,
    **filters: Any,
) -> None:
    """Find the records that hold every word of TEXT, and print the best matches first.

    STREAM is a name or a glob. TEXT is taken literally, and has no operators. With filters and no TEXT, the latest
    records come first.

    \b
    Example: consumer search search-cache 'POL-358 refund' --tag billing
    """
    if not text and all(value in (None, (), {}) for value in filters.values()):
        raise Misconfigured("Give a text to search for, or a filter such as --tag.")
    config = load(path)
    if not (is_glob(name) or registry.descriptor(config.stream(name).source).searchable):
        raise not_applicable(config, name, "text to search")
    with contextlib.closing(database_of(config, "read")) as database, database.read() as sql:
        rows = streams.every(sql, 0)
    for known in matching(rows.keys() & config.streams, name):
        with explained(known):
            rows[known].progress.require_binding(config.stream(known).binding)
    url, schema = config.destination_url(), config.destination.schema_name
    with Mirror(url, schema=schema, allow_stale=allow_stale, verified_within=verified_within) as mirror:
        try:
            hits = mirror.search(name, text, any=any_term, limit=limit, private=private, **filters)
        except Stale as stale:
            anyway = "" if stale.exit_code == 1 else ", or search it anyway with --allow-stale"
            raise Stale(f"{stale.message} See `consumer status`{anyway}.", stale.reason, stale.exit_code) from None
    if as_json:
        print_json([described(hit) for hit in hits])
    elif hits:
        lines = [(hit.stream, hit.record.record_id, hit.record.kind, hit.snippet) for hit in hits]
        first = 0 if is_glob(name) else 1
        print_table(("stream", "record", "type", "text")[first:], [line[first:] for line in lines])
    else:
        say("No record matches.")


def described(hit: Hit) -> dict[str, object]:
    record = hit.record
    found = {"record_id": record.record_id, "revision": record.revision, "type": record.kind, "tags": record.tags}
    return found | {"score": hit.score, "snippet": hit.snippet, "stream": hit.stream}
