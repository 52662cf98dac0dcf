"""The outbox for an operator: what waits, and why."""

import contextlib
from collections.abc import Callable
from typing import Any

from consumer.base.text import timestamp
from consumer.config import Config
from consumer.errors import Misconfigured
from consumer.store import database_of, outbox
from consumer.store.database import NoMirror, Sql
from consumer.store.outbox import Backlog


def waiting(
    config: Config, stream: str | None, webhook: str | None, change: Callable[[Sql, Backlog], None] | None = None
) -> list[dict[str, Any]]:
    """Describes the chosen queues as they stood, and makes a change to each."""
    every: list[Backlog] = []
    chosen: list[Backlog] = []
    with (
        contextlib.suppress(NoMirror),
        contextlib.closing(database_of(config, "write" if change else "read")) as database,
        database.write() if change else database.read() as sql,
    ):
        every = outbox.backlogs(sql)
        chosen = [it for it in every if stream in (None, it.stream) and webhook in (None, it.webhook)]
        if change:
            for backlog in chosen:
                change(sql, backlog)
    if stream is not None and stream not in {it.stream for it in every}:
        config.stream(stream)
    known = sorted({*config.webhooks, *(it.webhook for it in every)})
    if webhook is not None and webhook not in known:
        raise Misconfigured(f"There is no webhook {webhook!r}. The webhooks are: {', '.join(known) or 'none'}.")
    return [described(config, backlog) for backlog in chosen]


def described(config: Config, backlog: Backlog) -> dict[str, Any]:
    head, (state, reason) = backlog.head, why(config, backlog)
    return {
        "stream": backlog.stream,
        "webhook": backlog.webhook,
        "state": state,
        "reason": reason,
        "messages": backlog.messages,
        "records": backlog.records,
        "oldest_at": timestamp(backlog.oldest_millis),
        "next_type": head.type,
        "attempts": head.attempts,
        "last_error": head.error,
        "next_attempt_at": timestamp(head.due_millis) if state == "retrying" and head.due_millis else None,
    }


def why(config: Config, backlog: Backlog) -> tuple[str, str]:
    stream = backlog.stream
    if stream not in config.streams or backlog.webhook not in config.webhooks_of(stream):
        discard = f"consumer outbox discard {backlog.webhook} --stream {stream}"
        return "unconfigured", f"This config does not send it {stream}. Put that back, or run `{discard}`."
    if backlog.held:
        return "held", f"{stream} is halted ({backlog.halted}), and its records wait until that is cleared."
    if backlog.head.error:
        return "retrying", backlog.head.error
    return "ready", "Nothing is in the way: a running worker delivers these."
