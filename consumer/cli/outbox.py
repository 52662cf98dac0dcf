from functools import partial
from pathlib import Path
from typing import Any

import click

from consumer.app import load
from consumer.cli.terminal import config_option, json_option, print_json, print_table, say
from consumer.delivery import commands
from consumer.errors import Misconfigured
from consumer.reasons import sentence
from consumer.text import listed

ACTIONS = ("list", "retry", "skip", "discard")
REASONS_MAX = 10


@click.command()
@click.argument("action", type=click.Choice(ACTIONS), default="list")
@click.argument("name", required=False)
@click.option("--stream", metavar="STREAM", help="Act only on this stream's messages.")
@click.option("--record", metavar="ID", help="The id of the record to skip.")
@click.option("--yes", is_flag=True, help="Carry out a discard. Without this, it only lists what would be discarded.")
@config_option
@json_option
def outbox(
    action: str, name: str | None, stream: str | None, record: str | None, yes: bool, path: Path, as_json: bool
) -> None:
    """List the messages that wait for each webhook or sink, and say why they wait.

    NAME is the name of a webhook or sink. `list` is the default action. `retry` makes the worker try again now. `skip`
    sends a removal in place of one record, until that record changes. `discard` gives up every message that waits for
    NAME.

    \b
    Example: consumer outbox retry indexer
    """
    if action in ("discard", "skip") and not name:
        raise Misconfigured(f"Name the webhook or sink to {action} for. `consumer outbox` lists them.")
    if not (stream and record) if action == "skip" else record is not None:
        raise Misconfigured("To skip a record, run `consumer outbox skip NAME --stream STREAM --record ID`.")
    changes: dict[str, commands.Change | None] = {
        "retry": commands.retried,
        "skip": partial(commands.skipping, record or ""),
        "discard": commands.discarded if yes else None,
    }
    change = changes.get(action)
    queues = [it.as_json() for it in commands.change_queues(load(path), stream, name, change)]
    if action == "skip" and not queues:
        raise Misconfigured(f"Nothing of {stream} waits for {name}, so nothing was skipped. See `consumer outbox`.")
    if as_json:
        return print_json({"action": action, "applied": change is not None, "queues": queues})
    if action == "skip":
        return say(f"{name} will get record {record} as a removal, and the record itself once it has changed.")
    if not queues:
        return say("Nothing is waiting.")
    show(queues)
    if action == "retry":
        say("A running worker tries now, except where a halt holds them or the config has no such name.")
    elif action == "discard" and yes:
        again = f"consumer backfill {queues[0]['stream']} --to {name}"
        say(f"These are discarded. If the receiver is still in use, run `{again}`.")
    elif action == "discard":
        say("Nothing has changed. To delete these for good, add --yes.")


def show(queues: list[dict[str, Any]]) -> None:
    fields = ("stream", "webhook", "kind", "state", "messages", "records", "oldest_at", "attempts", "next_attempt_at")
    headers = ["to" if field == "webhook" else field.replace("_", " ") for field in fields]
    print_table(headers, [[queue[field] for field in fields] for queue in queues])
    say()
    reasons = dict.fromkeys(f"{queue['webhook']}: {sentence(queue['reason'], queue['next'])}" for queue in queues)
    for reason in list(reasons)[:REASONS_MAX]:
        say(reason)
    for queue in [queue for queue in queues if queue["answer"]][:REASONS_MAX]:
        say(f"{queue['webhook']} said of record {queue['refused_record']}: {queue['answer']!r}")
    for queue in [queue for queue in queues if queue["skipped"]][:REASONS_MAX]:
        say(f"{queue['webhook']} lacks these skipped records of {queue['stream']}: {listed(queue['skipped'])}.")
