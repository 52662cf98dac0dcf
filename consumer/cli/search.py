from pathlib import Path

import click

from consumer.app.members import load
from consumer.cli.jobs import not_applicable, open_destination
from consumer.cli.options import config_option, json_option, stream_argument
from consumer.cli.output import print_json, print_table, say
from consumer.reader import HITS_MAX, Hit, Mirror, Stale
from consumer.sources import registry
from consumer.store import streams


@click.command()
@stream_argument
@click.argument("text")
@config_option
@click.option("--tag", "tags", metavar="TAG", multiple=True, help="Only records with this tag. May be repeated.")
@click.option("--type", "kind", metavar="TYPE", help="Only records of this episode type.")
@click.option("--limit", type=click.IntRange(1, HITS_MAX), default=20, show_default=True, help="The most to show.")
@click.option("--allow-stale", is_flag=True, help="Search a halted or blocked stream too.")
@click.option("--verified-within", type=click.FloatRange(0), metavar="SECONDS", help="Refuse an older verification.")
@json_option
def search(
    name: str,
    text: str,
    path: Path,
    tags: tuple[str, ...],
    kind: str | None,
    limit: int,
    allow_stale: bool,
    verified_within: float | None,
    as_json: bool,
) -> None:
    """Find the records that hold every word of TEXT, the best first. TEXT is literal: it has no operators.

    \b
    Example: consumer search search-cache 'POL-358 refund' --tag billing
    """
    config = load(path)
    settings = config.stream(name)
    if not registry.descriptor(settings.source).searchable:
        raise not_applicable(config, name, "text to search")
    with open_destination(config, name, "read") as database, database.read() as sql:
        if row := streams.named(sql, name, 0):
            row.progress.require_binding(settings.binding)
    url, schema = config.destination_url(), config.destination.schema_name
    with Mirror(url, schema=schema, allow_stale=allow_stale, verified_within=verified_within) as mirror:
        try:
            hits = mirror.search(name, text, tags=tags, kind=kind, limit=limit)
        except Stale as stale:
            anyway = "" if stale.exit_code == 1 else ", or search it anyway with --allow-stale"
            raise Stale(f"{stale.message} See `consumer status`{anyway}.", stale.reason, stale.exit_code) from None
    if as_json:
        print_json([described(hit) for hit in hits])
    elif hits:
        print_table(("record", "type", "text"), [(hit.record.record_id, hit.record.kind, hit.snippet) for hit in hits])
    else:
        say("No record matches.")


def described(hit: Hit) -> dict[str, object]:
    record = hit.record
    found = {"record_id": record.record_id, "revision": record.revision, "type": record.kind, "tags": record.tags}
    return found | {"score": hit.score, "snippet": hit.snippet}
