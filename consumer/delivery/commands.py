"""Carries out `backfill`, `detach`, `drop --everywhere`, `outbox` and `verify --sink`."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from msgspec.structs import replace

from consumer import reasons, registry
from consumer.base.files import IdSet
from consumer.base.runtime import Backoff, off_loop, retry
from consumer.config import Config
from consumer.delivery.dispatcher import Dispatcher
from consumer.delivery.plan import RECORDS, Target, has_records
from consumer.delivery.sender import LOCK_POLL_SECONDS, Counts, Sender
from consumer.delivery.sinks import Put
from consumer.delivery.sinks.target import SinkTarget, bounded
from consumer.delivery.waiting import Queue, failure_of, queue_of
from consumer.engine.commands import takeover
from consumer.engine.destination import Destination
from consumer.engine.leases import StaleTimer
from consumer.engine.load import continue_backfill
from consumer.engine.stream import Stream
from consumer.errors import ConsumerError, Misconfigured
from consumer.model import same_content
from consumer.store import cursors, database_of, log
from consumer.store.cursors import Cursor, Retry, State, Wanted
from consumer.store.database import POSITION, NoMirror, Sql, storable
from consumer.store.streams import HandlerBackfill, StreamRow
from consumer.store.transaction import Transaction
from consumer.text import listed

WORKER_SECONDS = 2.5
HANDLER = "handler"
BACKFILL = "backfill"

Change = Callable[[Sql, Cursor], State]


async def require_loaded(stream: Stream) -> StreamRow:
    """Returns the stream's row. Raises if the stream is halted, has not loaded, or was made for other settings."""
    row = await stream.stored()
    if halt := row.progress.halt:
        raise halt.error()
    if not row.progress.loaded:
        raise ConsumerError(f"{stream.name} has not finished its first load. Let `consumer run` finish it first.")
    stream.require_binding()
    return row


async def backfill_handler(stream: Stream, *, restart: bool) -> dict[str, int]:
    """Sends the handler every record again, as the stream's writer. If this is cut short, the next writer finishes."""

    def begin(transaction: Transaction) -> int:
        transaction.attach_handler()
        now = transaction.progress
        if restart or not now.backfill:
            transaction.update(backfill=HandlerBackfill(0, now.backfill.marks_after if now.backfill else now.position))
        return 0 if restart or not now.backfill else now.backfill.records

    await require_loaded(stream)
    stream.require_handler()
    async with takeover(stream):
        earlier = await stream.write(begin)
        await continue_backfill(stream)
    return {"records": max(0, stream.progress.records - earlier), "resumed_after": earlier, "waiting": 0}


async def backfill_target(stream: Stream, target: Target, *, restart: bool) -> dict[str, int]:
    """Asks for a full epoch. If no worker is running to send it, this sends it, until the target fails."""
    destination, row = stream.destination, await require_loaded(stream)
    dispatcher = Dispatcher(destination, {stream.name: stream}, {(stream.name, target.name): target})

    def records_waiting(sql: Sql) -> int:
        cursor = cursors.named(sql, stream.name, target.name)
        after = 0 if not cursor or cursor.state.full_due else cursor.state.point.position or 0
        return log.count(sql, row.id, after, marks=False)

    def begin(sql: Sql) -> int:
        if cursor := cursors.named(sql, stream.name, target.name):
            state, full = replace(cursor.state, retry=Retry()), cursor.state.point.full
            if restart or not (full and full.reason == BACKFILL):
                state = replace(state, full_due=BACKFILL, full_asked_millis=destination.now_millis())
            cursors.change(sql, cursor, state)
        return records_waiting(sql)

    await dispatcher.register()
    records = await retry(partial(destination.write, begin), stream.backoff())
    if row.owner is None or row.state == reasons.State.STOPPED or target.name not in row.report.targets:
        await retry(stream.source_millis, stream.backoff())
        stream.live.state = reasons.State.STOPPED
        await dispatcher.drain(or_failing=True)
    waiting = await destination.read(records_waiting)
    return {"records": records, "resumed_after": max(0, row.progress.records - records), "waiting": waiting}


async def deliver_removals(
    destination: Destination, row: StreamRow, targets: Sequence[Target], source_millis: int | None
) -> None:
    """Empties the targets of a stream that is being dropped everywhere, or raises. `row` is as the drop found it.

    The mirror may have been lost or restored, and so know neither all that a target holds nor its last sequence.
    A full epoch that is numbered by the source's clock covers both.
    """

    def prepare(sql: Sql) -> None:
        now_millis = destination.now_millis()
        cursors.register(
            sql, [Wanted(row.name, it.name, it.takes(RECORDS), False, it.kind) for it in targets], now_millis
        )
        for cursor in cursors.find(sql, [row.name]):
            # Our own clock is the last resort, for a new cursor when the source is out of reach.
            highest = max(cursor.state.highest, (source_millis or 0) * 1000) or now_millis * 1000
            full_due = None if cursor.state.point.position is None else "dropped"
            cursors.change(sql, cursor, replace(cursor.state, highest=highest, full_due=full_due, evicted=None))

    async def deliver(target: Target) -> None:
        """Sends one target its removals, or raises.

        A worker that has this target may go first. It gets a second chance if we fail, since a sink's store may allow
        only one process at a time.
        """
        sender = Sender(destination, row.name, None, target, Counts())
        for worker_first in (row.role == "daemon" and target.name in row.report.targets, True):
            await retry(partial(destination.write, partial(end_backoff, row.name, target.name)), backoff)
            if worker_first:
                await wait_for_worker(destination, row.name, target.name)
            cursor = await sender.drain(or_failing=True)
            if not (failure := cursor and failure_of(cursor)):
                return
        raise ConsumerError(
            f"{target.kind.title()} {target.name} has not had every removal: {failure}",
            advice=f"bring it back, and run `consumer drop {row.name} --everywhere` again. To give it up, first take "
            f"it out of the config, and run `consumer detach {row.name} {target.name}`",
        )

    backoff = Backoff(destination.runtime.random)
    await retry(partial(destination.write, prepare), backoff)
    for error in await asyncio.gather(*map(deliver, targets), return_exceptions=True):
        if error:
            raise error


def end_backoff(stream: str, name: str, sql: Sql) -> None:
    """Forgets a cursor's failures, so that it is tried again at once."""
    if cursor := cursors.named(sql, stream, name):
        cursors.change(sql, cursor, replace(cursor.state, retry=Retry(), alert_retry=Retry()))


async def wait_for_worker(destination: Destination, stream: str, name: str) -> None:
    """Returns once the cursor has caught up, or has stood still for longer than a worker needs to notice it."""
    timer = StaleTimer()
    while cursor := await destination.read(partial(cursors.named, stream=stream, name=name)):
        if not (cursor.notices or has_records(cursor)) or timer.seconds(name, cursor.state.point) > WORKER_SECONDS:
            return
        await asyncio.sleep(LOCK_POLL_SECONDS)


def change_queues(config: Config, stream: str | None, name: str | None, change: Change | None) -> list[Queue]:
    """Returns the queues of one stream and target, or of all, and then applies `change` to each of them."""
    every: list[Cursor] = []
    queues = []
    with (
        contextlib.suppress(NoMirror),
        contextlib.closing(database_of(config, "write" if change else "read")) as database,
        database.write() if change else database.read() as sql,
    ):
        every = cursors.find(sql)
        for cursor in cursors.find(sql, None if stream is None else [stream], behind=True):
            if name in (None, cursor.name) and (queue := queue_of(sql, config, cursor)):
                queues.append(queue)
                if change:
                    cursors.change(sql, cursor, change(sql, cursor))
    if stream is not None and stream not in {it.stream.name for it in every}:
        config.stream(stream)
    known = sorted({*config.targets, *(it.name for it in every)})
    if name is not None and name not in known:
        raise Misconfigured(f"There is no webhook {name!r}, and no such sink. There are: {listed(known)}.")
    return queues


def retried(sql: Sql, cursor: Cursor) -> State:
    """Returns the cursor's state with its backoff ended."""
    state = cursor.state
    records, alerts = replace(state.retry, due_millis=0), replace(state.alert_retry, due_millis=0)
    return replace(state, retry=records, alert_retry=alerts)


def discarded(sql: Sql, cursor: Cursor) -> State:
    """Returns the cursor's state, moved past everything that waits."""
    return cursors.at_end(sql, cursor.stream, cursor.state)


def skipping(record_id: str, sql: Sql, cursor: Cursor) -> State:
    """Returns the cursor's state with this version of a waiting record to be sent as a removal."""
    state, stream = cursor.state, cursor.stream
    query = f"SELECT {POSITION.format(id='id')} FROM witness_records WHERE stream_id = ? AND record_id = ?"
    found = sql.rows(query, [stream.id, storable(record_id)])
    if record_id in state.skipped:
        return state
    if not found or state.point.position is None or (found[0][0] <= state.point.position and not state.full_due):
        raise Misconfigured(
            f"No record {record_id!r} of {stream.name} waits for {cursor.name}, so nothing was skipped.",
            advice="run `consumer outbox`, which names a record that is refused",
        )
    # The planned messages are forgotten, so that one with the removal in it gets a new sequence.
    skipped = {**state.skipped, record_id: found[0][0]}
    return replace(state, skipped=skipped, unconfirmed=(), retry=Retry(), entries_max=None)


async def detach(destination: Destination, row: StreamRow, name: str, renamed_to: str | None) -> str:
    """Retires a target or the handler, and returns its name. A target called "handler" wins over the handler."""
    found: list[Cursor] = await destination.read(partial(cursors.find, streams=[row.name]))
    handler = row.progress.handler
    if not renamed_to and (cursor := next((it for it in found if it.name == name), None)):
        await destination.write(partial(cursors.delete, cursor=cursor))
        return name
    if handler and name in (HANDLER, handler):
        async with takeover(handle := Stream(destination, row.name)):
            await handle.write(lambda it: it.update(handler=renamed_to) if renamed_to else it.detach_handler())
        return handler
    known = listed([*(it.name for it in found), *([HANDLER] if handler else [])])
    wanted = HANDLER if renamed_to else "webhook, sink or handler"
    raise Misconfigured(f"{row.name} has no {wanted} called {name!r}. It has: {known}.")


KINDS = ("missing", "changed", "extra")
PAGE_RECORDS = 200
SAMPLES = 5
CLOCK_MARGIN_MILLIS = 5000  # The sink expires records by its own clock, which may differ from ours.


@dataclass
class Drift:
    """The differences that `verify --sink` has found between a sink and the mirror."""

    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    samples: dict[str, list[str]] = field(default_factory=lambda: {kind: [] for kind in KINDS})
    compared: int = 0
    left_out: int = 0  # changes that have yet to be sent
    skipped: Sequence[str] = ()  # the records that an operator has had sent as removals

    def note(self, kind: str, record_id: str) -> None:
        self.counts[kind] += 1
        self.samples[kind] = [*self.samples[kind], record_id][:SAMPLES]

    def as_json(self) -> dict[str, Any]:
        figures = {"compared": self.compared, "left_out": self.left_out}
        return {**self.counts, **figures, "skipped": list(self.skipped), "samples": self.samples}


async def verify_sink(destination: Destination, stream: str, target: SinkTarget) -> Drift:
    """Compares the sink with the log up to its cursor.

    The sink is read first, so a change that is sent meanwhile shows in the mirror as later, and is left out.
    """
    cursor = await destination.read(lambda sql: cursors.named(sql, stream, target.name))
    if cursor is None or cursor.state.in_full:
        raise ConsumerError(f"Sink {target.name} has yet to be filled with {stream}. See `consumer outbox`.")
    if not await target.call(lambda sink: hasattr(sink, "contents")):
        raise Misconfigured(f"Sink {target.name} cannot list what it holds. Give it a method contents(stream).")
    row, through, skipped = cursor.stream, cursor.state.point.position or 0, cursor.state.skipped
    drift, seen = Drift(skipped=list(skipped)), IdSet()

    def unseen(puts: Sequence[Put]) -> list[Put]:
        """Returns the records that were not listed before, since a scan may name a record twice."""
        fresh = {it.record_id: it for it in puts if not seen.has_any([it.record_id])}
        seen.add(list(fresh))
        return list(fresh.values())

    def note_missing(entries: Sequence[log.Entry]) -> None:
        soon = destination.now_millis() + CLOCK_MARGIN_MILLIS
        for it in entries:
            lasting = it.expires_at_millis is None or it.expires_at_millis > soon
            sent = not it.reason and it.position <= through and it.record_id not in skipped
            if lasting and sent and not seen.has_any([it.record_id]):
                drift.compared += 1
                drift.note("missing", it.record_id)

    held: Iterator[Put] = await target.call(lambda sink: iter(sink.contents(stream)))
    while page := await target.call(lambda _: list(islice(held, PAGE_RECORDS))):
        puts = await off_loop(destination.runtime, partial(unseen, page))
        await destination.read(partial(compare, row, through, puts, drift))
    after = 0
    while after < through and (
        entries := await destination.read(partial(log.page, stream_id=row.id, after=after, limit=PAGE_RECORDS))
    ):
        await off_loop(destination.runtime, partial(note_missing, entries))
        after = entries[-1].position
    drift.left_out = await destination.read(lambda sql: log.count(sql, row.id, through))
    return drift


def compare(row: StreamRow, through: int, puts: Sequence[Put], drift: Drift, sql: Sql) -> None:
    """Notes those of the sink's records that differ from the mirror's, or that the mirror lacks."""
    of_these, params = "WHERE stream_id = ? AND record_id = ANY(?)", [row.id, [storable(it.record_id) for it in puts]]
    rows = sql.rows(f"SELECT record_id, id, record, expires_at_millis FROM witness_records {of_these}", params)
    marks = sql.rows(f"SELECT record_id, id FROM witness_marks {of_these}", params)
    later = {it[0] for it in (*rows, *marks) if it[1] > log.key_of(row.id, through)}
    ours = {record_id: (text, bounded(expiry)) for record_id, _, text, expiry in rows}
    for put in (it for it in puts if it.record_id not in later):
        drift.compared += 1
        if put.record_id in ours:
            if not equal(put, *ours[put.record_id]):
                drift.note("changed", put.record_id)
        elif registry.descriptor(row.source).complete_listing:  # Otherwise the sink may hold older history.
            drift.note("extra", put.record_id)


def equal(put: Put, text: str, expiry: int | None) -> bool:
    """Returns whether a sink's record has this content and expiry. Text that is not JSON counts as different."""
    try:
        return put.expires_at_millis == expiry and same_content(text, put.json)
    except (ValueError, RecursionError):
        return False
