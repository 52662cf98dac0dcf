from functools import partial
from pathlib import Path

import click

from consumer.app import assembly
from consumer.cli.jobs import on_stream
from consumer.cli.options import config_option, json_option, stream_argument
from consumer.cli.output import print_json, say
from consumer.config import load
from consumer.delivery.backfill import send_mirror, target_named


@click.command()
@stream_argument
@click.option("--to", "to", metavar="NAME", required=True, help='A webhook\'s name, or "handler".')
@click.option("--restart", is_flag=True, help="Start from the first record, even if an earlier run was cut short.")
@config_option
@json_option
def backfill(name: str, to: str, restart: bool, path: Path, as_json: bool) -> None:
    """Send every record of a mirror to a webhook or to the stream's handler.

    It is safe beside a running worker. If it is interrupted, the same command carries on.

    \b
    Example: consumer backfill search-cache --to indexer
    """
    config = load(path)
    job = partial(send_mirror, config, target_named(config, name, to), assembly.network_on, restart=restart)
    done = on_stream(config, name, job, access="write", label=f"Sending {name} to {to}")
    if as_json:
        return print_json({"stream": name, "to": to, **done})
    earlier = f", after the {done['resumed_after']:,} of an earlier run" if done["resumed_after"] else ""
    say(f"Sent {done['records']:,} records of {name} to {to}{earlier}.")
    if done["waiting"]:
        say(
            f"{done['waiting']:,} are still in the outbox, for `consumer run` to deliver. Watch with `consumer outbox`."
        )
