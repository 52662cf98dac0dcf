import contextlib
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from consumer.app.members import load
from consumer.base.text import listed
from consumer.cli.options import config_option, json_option
from consumer.cli.output import print_json, print_table, say
from consumer.config import Config
from consumer.delivery.waiting import described
from consumer.errors import Misconfigured
from consumer.store import cursors, database_of
from consumer.store.cursors import Cursor, State
from consumer.store.database import NoMirror, Sql

ACTIONS = ("list", "retry", "discard")
REASONS_MAX = 10


@click.command()
@click.argument("action", type=click.Choice(ACTIONS), default="list")
@click.argument("webhook", required=False)
@click.option("--stream", metavar="NAME", help="Only this stream's messages.")
@click.option("--yes", is_flag=True, help="Really discard. Without it, only list what would go.")
@config_option
@json_option
def outbox(action: str, webhook: str | None, stream: str | None, yes: bool, path: Path, as_json: bool) -> None:
    """List the messages that wait for each webhook or sink, and why.

    `retry` ends their backoff. `discard` moves one webhook past them, so that its receiver never gets them.

    \b
    Example: consumer outbox retry indexer
    """
    if action == "discard" and not webhook:
        raise Misconfigured("Name the webhook or sink whose messages are to go. `consumer outbox` lists them.")
    change = action if action == "retry" or (action == "discard" and yes) else None
    queues = waiting(load(path), stream, webhook, change)
    if as_json:
        return print_json({"action": action, "applied": change is not None, "queues": queues})
    if not queues:
        return say("Nothing is waiting.")
    show(queues)
    if action == "retry":
        say("A running worker tries now, except where a halt holds them or the config has no such name.")
    elif action == "discard" and yes:
        again = f"consumer backfill {queues[0]['stream']} --to {webhook}"
        say(f"These are discarded. If the receiver is still in use, run `{again}`.")
    elif action == "discard":
        say("Nothing has changed. To delete these for good, add --yes.")


def waiting(config: Config, stream: str | None, webhook: str | None, change: str | None) -> list[dict[str, Any]]:
    """Describes the chosen queues as they stood, and makes a change to each."""
    every: list[Cursor] = []
    queues = []
    with (
        contextlib.suppress(NoMirror),
        contextlib.closing(database_of(config, "write" if change else "read")) as database,
        database.write() if change else database.read() as sql,
    ):
        every = cursors.find(sql)
        for cursor in cursors.find(sql, None if stream is None else [stream], behind=True):
            if webhook in (None, cursor.name) and (queue := described(sql, config, cursor)):
                queues.append(queue)
                if change:
                    cursors.change(sql, cursor, changed(sql, cursor, change))
    if stream is not None and stream not in {it.stream.name for it in every}:
        config.stream(stream)
    known = sorted({*config.targets, *(it.name for it in every)})
    if webhook is not None and webhook not in known:
        raise Misconfigured(f"There is no webhook {webhook!r}, and no such sink. There are: {listed(known)}.")
    return queues


def changed(sql: Sql, cursor: Cursor, change: str) -> State:
    state = cursor.state
    if change == "discard":
        return cursors.at_end(sql, cursor.stream, state)
    return replace(
        state, retry=replace(state.retry, due_millis=0), alert_retry=replace(state.alert_retry, due_millis=0)
    )


def show(queues: list[dict[str, Any]]) -> None:
    fields = ("stream", "webhook", "state", "messages", "records", "oldest_at", "attempts", "next_attempt_at")
    print_table([field.replace("_", " ") for field in fields], [[queue[f] for f in fields] for queue in queues])
    say()
    for reason in list(dict.fromkeys(f"{queue['webhook']}: {queue['reason']}" for queue in queues))[:REASONS_MAX]:
        say(reason)
    for queue in [queue for queue in queues if queue["answer"]][:REASONS_MAX]:
        say(f"{queue['webhook']} said of record {queue['refused_record']}: {queue['answer']!r}")
