import contextlib
from pathlib import Path
from typing import Any

import click

from consumer.app import discovery
from consumer.base.files import Key
from consumer.cli.jobs import run_job
from consumer.cli.terminal import config_option, json_option, key_options, print_json, print_table, say, warn
from consumer.config import load
from consumer.errors import ConsumerError, Misconfigured

ROWS_MAX = 40


@click.command()
@config_option
@key_options
@click.option(
    "--group",
    "only",
    metavar="NAME",
    help="List for this group only. This is needed if the groups are on several servers.",
)
@click.option("--again", metavar="STREAM", help="Follow dropped members again, by name or glob. This needs no key.")
@json_option
def discover(
    path: Path, key_file: Path | None, key_env: str | None, only: str | None, again: str | None, as_json: bool
) -> None:
    """List the tenant's scopes with an administrator's key, and record those that a group matches.

    A running worker follows the new members within seconds. The output also names the scopes that no stream or group
    follows.

    The key needs credential_admin. Scopes that are private to another subject, or forbidden to the group's own key, are
    listed as unreadable. This works before the first run, and repeating it is harmless.

    \b
    Example: consumer discover --key-file admin.key
    """
    config, listings = load(path), dict[str, discovery.Listing]()
    if not (key_file or key_env or again):
        raise Misconfigured("Name an administrator's key, with --key-file or --key-env. The worker's own cannot list.")
    returning = [] if again is None else discovery.dropped_among(config, again)
    if key_file or key_env:
        groups = discovery.groups_to_list(config, only)
        try:
            key = Key(key_file, key_env)
            listings = run_job(lambda network: discovery.list_scopes(config, only, key, network))
        except ConsumerError as error:
            with contextlib.suppress(ConsumerError):  # The first error is the one to show.
                discovery.note_look(config, groups, error.seen)
            raise
    for warning in filter(None, (it.warning for it in listings.values())):
        warn(warning)
    report = discovery.summary(config, listings, discovery.record(config, listings, returning))
    print_json(report) if as_json else show(report)


def show(report: dict[str, Any]) -> None:
    say(f"New members: {len(report['added']):,}. Members in all: {report['members']:,}.")
    headings = {
        "added": "Recorded. A running worker follows them within seconds; if there is none, `consumer run` does:",
        "dropped": "Dropped, and left so. `consumer discover --again STREAM` brings one back:",
        "unfollowed": "Nothing follows these scopes. To follow one, widen a group's scopes or add a stream:",
        "unreadable": "Our key may not read these. Widen its policy or, for a private scope, use its owner's key:",
    }
    for part, heading in headings.items():
        if entries := report[part]:
            say()
            say(heading)
            rows = [row_of(entry) for entry in entries[:ROWS_MAX]]
            print_table(list(rows[0]), [list(row.values()) for row in rows])
            if len(entries) > ROWS_MAX:
                say(f"... and {len(entries) - ROWS_MAX:,} more (--json lists them).")


def row_of(entry: dict[str, Any]) -> dict[str, object]:
    scope = {field.removesuffix("_id"): value for field, value in entry["scope"].items()}
    return {"stream": entry["stream"]} | scope if "stream" in entry else scope | {"owner": entry["private_subject_id"]}
