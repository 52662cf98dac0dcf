from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from consumer.cli.options import config_option, json_option
from consumer.cli.output import print_json, print_table, say
from consumer.config import load
from consumer.delivery.waiting import waiting
from consumer.errors import Misconfigured
from consumer.store import outbox as stored
from consumer.store.database import Sql
from consumer.store.outbox import Backlog

ACTIONS: dict[str, Callable[[Sql, Backlog], None] | None] = {
    "list": None,
    "retry": stored.make_due,
    "discard": stored.discard,
}
REASONS_MAX = 10


@click.command()
@click.argument("action", type=click.Choice(list(ACTIONS)), default="list")
@click.argument("webhook", required=False)
@click.option("--stream", metavar="NAME", help="Only this stream's messages.")
@click.option("--yes", is_flag=True, help="Really discard. Without it, only list what would go.")
@config_option
@json_option
def outbox(action: str, webhook: str | None, stream: str | None, yes: bool, path: Path, as_json: bool) -> None:
    """List the messages that wait for each webhook, and why.

    `retry` ends their backoff. `discard` deletes one webhook's messages, which its receiver then never gets.

    \b
    Example: consumer outbox retry indexer
    """
    if action == "discard" and not webhook:
        raise Misconfigured("Name the webhook whose messages are to go: consumer outbox discard WEBHOOK")
    change = ACTIONS[action] if yes or action != "discard" else None
    queues = waiting(load(path), stream, webhook, change)
    if as_json:
        return print_json({"action": action, "applied": change is not None, "queues": queues})
    if not queues:
        return say("Nothing is waiting.")
    show(queues)
    if action == "retry":
        say("A running worker tries now, except where a halt holds them or the config has no such webhook.")
    elif action == "discard" and yes:
        say("These are discarded. If the receiver is still in use, empty it, then run `consumer backfill`.")
    elif action == "discard":
        say("Nothing has changed. To delete these for good, add --yes.")


def show(queues: list[dict[str, Any]]) -> None:
    fields = ("stream", "webhook", "state", "messages", "records", "oldest_at", "attempts", "next_attempt_at")
    print_table([field.replace("_", " ") for field in fields], [[queue[f] for f in fields] for queue in queues])
    say()
    for reason in list(dict.fromkeys(f"{queue['webhook']}: {queue['reason']}" for queue in queues))[:REASONS_MAX]:
        say(reason)
