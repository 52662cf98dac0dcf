"""Sends a queue's next message. Its lock is held from the read to the acknowledgement, and no longer."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from functools import partial
from typing import Literal

from consumer.base.backoff import RETRY_AFTER_SECONDS_MAX, delay
from consumer.base.logs import log
from consumer.delivery import bodies
from consumer.delivery.target import Target
from consumer.engine.handle import Destination
from consumer.errors import Retryable
from consumer.store import outbox
from consumer.store.database import Lock, Sql
from consumer.store.outbox import Backlog

RETRY_FIRST_SECONDS = 1
RETRY_LONGEST_SECONDS = 60
MERGED_MESSAGES_MAX = 1000

Outcome = Literal["delivered", "failed", "taken", "nothing"]


def seconds_until_due(backlog: Backlog, now_millis: int) -> float:
    """A wait longer than any that we set means that the clock has stepped back."""
    seconds = (backlog.head.due_millis - now_millis) / 1000
    return seconds if 0 < seconds <= 2 * RETRY_AFTER_SECONDS_MAX else 0


async def attempt(destination: Destination, target: Target, seen: Backlog) -> tuple[Outcome, Backlog | None]:
    """Returns how it went, and the queue as it then stands. Raises only what the destination does."""

    def current(sql: Sql) -> Backlog | None:
        return outbox.backlog_of(sql, seen.stream, seen.webhook)

    def read(sql: Sql) -> tuple[Backlog | None, str | None]:
        now = current(sql)
        if now is None or now.lock != seen.lock or now.held or seconds_until_due(now, destination.now_millis()):
            return now, None
        return now, outbox.body_of(sql, now)

    async with target.slots, locked(destination, seen.lock) as ours:
        if not ours:
            return "taken", await destination.read(current)
        backlog, body = await destination.read(read)
        if backlog is None or body is None:
            return "nothing", backlog
        try:
            await target.post(body)
        except Retryable as trouble:
            return "failed", await postpone(destination, backlog, trouble)
        if backlog.head.attempts:
            report(logging.INFO, "webhook_recovered", backlog, "It accepts messages again.")
        return "delivered", await destination.write(partial(acknowledge, backlog, target.settings.message_bytes_max))


@contextlib.asynccontextmanager
async def locked(destination: Destination, lock: Lock) -> AsyncIterator[bool]:
    """One lane keeps the calls in order, so even a caller that is cancelled leaves nothing locked."""
    executor = destination.runtime.executor("delivery locks", 1)
    try:
        yield await executor.submit(partial(destination.database.try_lock, lock))
    finally:
        await asyncio.shield(executor.submit(partial(destination.database.unlock, lock)))


def acknowledge(backlog: Backlog, bytes_max: int, sql: Sql) -> Backlog | None:
    """Also merges the small messages that come next, or a distant receiver could never keep up with a trickle.

    Only now is it certain that none of them has been sent, so no message changes under its id.
    """
    if outbox.remove_head(sql, backlog) and not backlog.head.urgent:
        run = outbox.small_run(sql, backlog, bytes_max, MERGED_MESSAGES_MAX)
        if run:
            outbox.replace_run(sql, backlog, run, bodies.merged(run))
    return outbox.backlog_of(sql, backlog.stream, backlog.webhook)


async def postpone(destination: Destination, backlog: Backlog, trouble: Retryable) -> Backlog | None:
    attempts = backlog.head.attempts + 1
    seconds = delay(
        attempts, destination.runtime.random, trouble.retry_after, RETRY_FIRST_SECONDS, RETRY_LONGEST_SECONDS
    )
    due_millis = destination.now_millis() + round(seconds * 1000)
    said = f"{trouble.message} That was attempt {attempts}; the next is in {seconds:.0f} s."
    report(logging.WARNING, "webhook_failed", backlog, said)

    def write(sql: Sql) -> Backlog | None:
        outbox.postpone_head(sql, backlog, trouble.message, due_millis)
        return outbox.backlog_of(sql, backlog.stream, backlog.webhook)

    return await destination.write(write)


def report(level: int, event: str, backlog: Backlog, said: str) -> None:
    log(level, event, f"webhook {backlog.webhook}: {said}", stream=backlog.stream, webhook=backlog.webhook)
