"""What an operator may ask of a stream's handler and targets: send everything again, empty them, or retire one."""

from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from consumer.base.backoff import Backoff, persist
from consumer.base.runtime import race
from consumer.base.text import listed
from consumer.delivery.dispatcher import Dispatcher
from consumer.delivery.sinks.target import SinkTarget
from consumer.delivery.target import Target
from consumer.delivery.waiting import failure_of
from consumer.engine.handle import Destination, StreamHandle
from consumer.engine.load import fill_handler
from consumer.engine.stream import Stream
from consumer.engine.takeover import takeover
from consumer.errors import ConsumerError, Halt, Misconfigured
from consumer.reasons import State
from consumer.store import cursors, log
from consumer.store.cursors import Cursor, Retry
from consumer.store.database import Sql
from consumer.store.streams import Fill, StreamRow
from consumer.store.transaction import Transaction

HANDLER = "handler"
BACKFILL = "backfill"


async def require_loaded(stream: Stream) -> StreamRow:
    row = await stream.stored()
    if halt := row.progress.halt:
        raise Halt(halt.reason, halt.message)
    if not row.progress.loaded:
        raise ConsumerError(f"{stream.name} has not finished its first load. Let `consumer run` finish it first.")
    stream.require_binding()
    return row


async def backfill_handler(stream: Stream, *, restart: bool) -> dict[str, int]:
    """It borrows the stream. If it is cut short, the stream's next writer finishes the job."""

    def begin(transaction: Transaction) -> int:
        transaction.attach_handler()
        now = transaction.progress
        if restart or not now.fill:
            transaction.update(fill=Fill(0, now.fill.marks_after if now.fill else now.position))
        return 0 if restart or not now.fill else now.fill.records

    await require_loaded(stream)
    stream.require_handler()
    async with takeover(stream):
        earlier = await stream.write(begin)
        await fill_handler(stream)
    return {"records": max(0, stream.progress.records - earlier), "resumed_after": earlier, "waiting": 0}


async def backfill_target(stream: Stream, target: Target, *, restart: bool) -> dict[str, int]:
    """Asks for a full epoch. Unless a running worker will, it also delivers, for as long as the target accepts."""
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
    records = await persist(partial(destination.write, begin), stream.backoff())
    if row.owner is None or row.state == State.STOPPED or target.name not in row.report.targets:
        await persist(stream.source_millis, stream.backoff())
        stream.live.state = State.STOPPED
        await race(dispatcher.drained(or_failing=True), dispatcher.run())
    waiting = await destination.read(records_waiting)
    return {"records": records, "resumed_after": max(0, row.progress.records - records), "waiting": waiting}


async def deliver_removals(
    destination: Destination, stream: str, targets: Mapping[str, Target], source_millis: int
) -> None:
    """For a stream that is being dropped everywhere. Raises unless every target has had the whole log.

    The mirror may have been restored, and so know neither all that a target holds nor its last sequence. A full epoch
    that is numbered by the source's clock covers both.
    """

    def prepare(sql: Sql) -> None:
        for cursor in cursors.find(sql, [stream]):
            if cursor.state.highest or cursor.stream.progress.position or cursor.state.point.position is None:
                highest = max(cursor.state.highest, source_millis * 1000)
                full_due = None if cursor.state.point.position is None else "dropped"
                state = replace(cursor.state, highest=highest, full_due=full_due, retry=Retry(), alert_retry=Retry())
                cursors.change(sql, cursor, state)
            else:  # the stream never had anything to send
                cursors.delete(sql, cursor)

    dispatcher = Dispatcher(destination, {stream: None}, {(stream, name): it for name, it in targets.items()})
    await persist(partial(destination.write, prepare), Backoff(destination.runtime.random))
    await race(dispatcher.drained(or_failing=True), dispatcher.run())
    for cursor in await destination.read(partial(cursors.find, streams=[stream], behind=True)):
        if failure := failure_of(cursor):
            raise ConsumerError(
                f"{targets[cursor.name].kind.title()} {cursor.name} has not had every removal: {failure} Bring it back "
                f"and run this again, or give it up first with `consumer detach {stream} {cursor.name}`."
            )
    for target in targets.values():
        if isinstance(target, SinkTarget):
            await target.forget(stream)


async def detach(destination: Destination, row: StreamRow, name: str, renamed_to: str | None) -> str:
    """Returns the name of what it retired. A target that is called "handler" comes before the handler."""
    found: list[Cursor] = await destination.read(partial(cursors.find, streams=[row.name]))
    handler = row.progress.handler
    if not renamed_to and (cursor := next((it for it in found if it.name == name), None)):
        await destination.write(partial(cursors.delete, cursor=cursor))
        return name
    if handler and name in (HANDLER, handler):
        async with takeover(handle := StreamHandle(destination, row.name)):
            await handle.write(lambda it: it.update(handler=renamed_to) if renamed_to else it.detach_handler())
        return handler
    known = listed([*(it.name for it in found), *([HANDLER] if handler else [])])
    wanted = HANDLER if renamed_to else "webhook, sink or handler"
    raise Misconfigured(f"{row.name} has no {wanted} called {name!r}. It has: {known}.")
