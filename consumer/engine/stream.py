"""Joins one stream's rows in the destination to its source, holds its live status, and paces its commits."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from consumer import registry
from consumer.base.logs import log
from consumer.base.runtime import Backoff, Condition, monotonic, off_loop
from consumer.engine.destination import Destination
from consumer.errors import Blocked, ConsumerError, Fenced, Halt
from consumer.model import Indexing, Verdict
from consumer.ports import Checkpointed, Confirmed, Feed, OpenFeed, Source
from consumer.reasons import Reason, State
from consumer.store import streams
from consumer.store.fencing import Claim, Writer
from consumer.store.records import Records
from consumer.store.streams import Progress, Report, StreamRow
from consumer.store.transaction import Handler, Transaction

LEVELS = {
    State.HALTED: logging.ERROR,
    State.BLOCKED: logging.ERROR,
    State.RETRYING: logging.WARNING,
    State.WAITING: logging.WARNING,
}
WORKING = (State.LOADING, State.FOLLOWING)


@dataclass
class LiveStatus:
    """Holds a stream's state and figures in memory, for its heartbeats, the metrics and the status page."""

    name: str
    source: str = ""
    server: str = ""
    state: State = State.STARTING
    trouble: ConsumerError | None = None  # Why it is in that state.
    verified_millis: int | None = None
    pending: int | None = None
    lag_seconds: float | None = None
    load_fraction: float | None = None
    progress: Progress = field(default_factory=Progress)
    changes_applied: int = 0  # This and `commits` count only this process's work.
    commits: int = 0
    targets: tuple[str, ...] = ()  # The webhooks and sinks that this process sends it to.
    on_change: Callable[["LiveStatus"], None] = lambda live: None

    @property
    def reason(self) -> str | None:
        return self.trouble.reason if self.trouble else None

    def enter(self, state: State, trouble: ConsumerError | None = None) -> None:
        """Changes the state, and logs the change. Entering the same state for the same cause does nothing."""
        before = self._description()
        self.state, self.trouble = state, trouble and trouble.about(self.name)
        if self._description() != before:
            log(LEVELS.get(state, logging.INFO), state, self._description(), stream=self.name, reason=self.reason)
            self.on_change(self)

    def report(self) -> Report:
        """Returns what a heartbeat stores. A stream that is not working has no known backlog or lag."""
        state, trouble = self.state, self.trouble
        reason, seen, advice = (trouble.reason, trouble.seen, trouble.advice) if trouble else (None, None, None)
        pending, lag = (self.pending, self.lag_seconds) if state in WORKING else (None, None)
        return Report(state, reason, seen, self.verified_millis, pending, lag, self.load_fraction, self.targets, advice)

    def _description(self) -> str:
        reason = f" ({self.reason})" if self.reason else ""
        return f"{self.state}{reason}: {self.trouble.message}" if self.trouble else self.state


GAP_SECONDS = 1
TRICKLE_SECONDS = 10
SAVED_MAX = 5


class CommitPace:
    """Limits how often the server's checkpoint is committed, since each commit is a write on the server.

    A full page may be committed once a second. A smaller commit costs a token, and one token accrues every 10 s. An
    interval that the config states replaces both rules.
    """

    def __init__(self, stated_seconds: float | None) -> None:
        self._stated = stated_seconds
        self._tried_at = self._refilled_at = -math.inf  # At `_refilled_at`, all tokens are back.

    def trying(self) -> None:
        self._tried_at = monotonic()

    def committed(self, *, full_page: bool) -> None:
        if self._stated is None and not full_page:
            self._refilled_at = max(self._refilled_at, self._tried_at) + TRICKLE_SECONDS

    def seconds_of_gap(self) -> float:
        """Returns how long to wait so that two attempts keep their least distance."""
        return max(0, self._tried_at + (GAP_SECONDS if self._stated is None else self._stated) - monotonic())

    def seconds_to_token(self) -> float:
        """Returns how long it is until a token is available."""
        return max(0, self._refilled_at - (SAVED_MAX - 1) * TRICKLE_SECONDS - monotonic())


DIAGNOSE_TRIES = 10
FRESH_MILLIS = 5000
LINGER_SECONDS = 0.1  # An open transaction waits this long for the next pages of a backlog.
TRANSACTION_MILLIS = 800  # After this it takes no more pages, so it commits about once a second.


T = TypeVar("T")


class Stream:
    """Reads and writes one stream's rows in the destination, and checks them against its source.

    `drop`, `detach` and `verify --sink` give it no source, since they must work when its server or its key is gone.
    """

    def __init__(
        self, destination: Destination, name: str, source: Source | None = None, handler: Handler | None = None
    ) -> None:
        self.destination, self.name, self.handler, self._source = destination, name, handler, source
        self.live = LiveStatus(name, source.kind, source.server) if source else LiveStatus(name)
        self.changed = Condition()
        self.id = 0
        self.writer: Writer | None = None
        self.queued_at: float | None = None  # When the unfinished write was submitted.
        self.running_since: float | None = None  # When its transaction began.
        self._lock = asyncio.Lock()
        self.checkpoint: Checkpointed | None = source if isinstance(source, Checkpointed) else None
        self.clock = destination.clocks[self.live.server]
        self.indexing: Indexing = "words"  # The kind of search index that its settings ask for.
        self.advances = 0  # Counts the successes that show an error to be over. Each resets the backoff.
        self.stall: ConsumerError | None = None
        self.moves = 0  # Counts work done, so that `run --once` can tell that it is not stuck.
        self.pace = CommitPace(self.checkpoint.commit_seconds if self.checkpoint else None)
        self.commit_unanswered = False  # While it is set, only a diagnose can tell where the checkpoint is.
        self._hurried = False
        self.on_scan: Callable[[float | None], None] = lambda fraction: None

    @property
    def source(self) -> Source:
        if self._source is None:
            raise RuntimeError(f"{self.name} was opened without its source.")
        return self._source

    @property
    def descriptor(self) -> registry.Descriptor[Any, Source]:
        return registry.descriptor(self.source.kind)

    @property
    def progress(self) -> Progress:
        return self.live.progress

    def require_handler(self) -> None:
        self.progress.require_handler(self.name, self.handler.name if self.handler else None)

    def adopt(self, row: StreamRow) -> None:
        """Takes the stream's id and progress from its stored row."""
        self.id, self.live.progress = row.id, row.progress
        self.live.verified_millis = row.report.verified_millis

    async def stored(self) -> StreamRow:
        """Reads the stream's row, adopts it and returns it."""
        row = await self.destination.read(lambda sql: streams.named(sql, self.name, self.destination.now_millis()))
        if row is None:
            raise ConsumerError(f"The destination holds nothing for {self.name} yet. Start it with `consumer run`.")
        self.adopt(row)
        return row

    async def records(self, question: Callable[[Records], T]) -> T:
        """Answers a question about the stream's records, in a read transaction."""
        return await self.destination.read(lambda sql: question(Records(sql, self.id)))

    async def claim(self, row: StreamRow, role: str, *, break_lock: bool = False) -> bool:
        """Tries to become the stream's writer, and returns whether that worked. It fails if `row` is out of date."""
        owner = f"{role}:{self.destination.runtime.random.getrandbits(64):016x}"
        self.adopt(row)
        asked = Claim(row, owner, break_lock), partial(setattr, self, "writer")
        await self._serialised(lambda: self.destination.claims.submit(asked))
        return self.writer is not None

    async def write(self, work: Callable[[Transaction], T]) -> T:
        """Runs `work` in a transaction, as the stream's writer. It raises `Fenced` if another has taken over."""
        writer, report = self._held(), self.live.report()
        clock = asyncio.get_running_loop().time

        def timed(transaction: Transaction) -> T:
            self.running_since = clock()
            return work(transaction)

        return await self._run(lambda: writer.write(timed, self.handler, report, self.destination.now_millis()))

    async def reread(self) -> None:
        """Reads the stored progress again, since a write that reported an error may still have committed."""
        writer = self._held()
        await self._run(lambda: writer.reread(self.destination.now_millis()))

    async def release(self) -> None:
        """Stops being the stream's writer, if this process is, and stores its last report."""
        report = self.live.report()

        def submit() -> "asyncio.Future[None]":
            writer, self.writer = self.writer, None
            if writer is None:
                return asyncio.ensure_future(asyncio.sleep(0))
            return self.destination.releases.submit((writer, report))

        if self.writer or self._lock.locked():  # A claim may be under way.
            await self._serialised(submit)

    def hurry(self) -> None:
        """Ends the stream's present or next `rest`, because an application is waiting for it to catch up."""
        self._hurried = True
        self.changed.notify()

    async def rest(self, seconds: float) -> bool:
        """Sleeps for `seconds`, unless `hurry` is called. Returns whether it was."""
        await self.changed.until(lambda: self._hurried, seconds)
        hurried, self._hurried = self._hurried, False
        return hurried

    def backoff(self) -> Backoff:
        """Returns a backoff that starts again whenever the stream makes progress."""
        return Backoff(self.destination.runtime.random, lambda: self.advances)

    async def key_changed(self) -> bool:
        return await off_loop(self.destination.runtime, self.source.key.changed, self.source.key.folder)

    def uncommitted(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.uncommitted(self.progress.point)

    def commit_due(self) -> bool:
        """Returns whether the checkpoint is behind, and the pace allows a commit."""
        if not (self.checkpoint and self.uncommitted()):
            return False
        return not self.pace.seconds_to_token() or self.checkpoint.page_behind(self.progress.point)

    def now_millis(self) -> int:
        return self.destination.now_millis()

    async def source_millis(self) -> int:
        return await self.clock.millis(self.source)

    def caught_up(self, at_millis: int) -> None:
        """Notes that the mirror has everything that the source held at that time."""
        was = self.live.verified_millis
        if was is None or not at_millis <= was <= self.now_millis():  # It goes back only if our clock did.
            self.live.verified_millis = at_millis
        if was is None or at_millis - was > FRESH_MILLIS:  # Tell readers now, and not at the next heartbeat.
            self.live.on_change(self.live)

    def require_binding(self) -> None:
        self.progress.require_binding(self.source.binding)

    async def diagnose(self) -> OpenFeed:
        """Raises unless the server's history holds the stored witness."""
        self.require_binding()
        verdict, open_feed = await self.source.diagnose(self.progress.point)
        if self.progress.block or self.progress.empty:
            await self.write(lambda transaction: transaction.update(block=None, empty=False))
        self.diagnosed(verdict)
        return open_feed

    def diagnosed(self, verdict: Verdict) -> None:
        """Takes the backlog and the lag from a clean diagnose, and returns to a working state if that is justified."""
        live, was = self.live, self.live.pending
        live.pending = verdict.pending
        live.lag_seconds = verdict.lag_seconds if verdict.lag_seconds or verdict.idle else None  # Or it is unknown.
        # After an error a clean diagnose is not enough: the state holds until something gets done.
        if verdict.idle and (live.state in WORKING or not self.commit_due()):
            self.advances += 1
            self._enter_working_state()
        elif live.state in (State.STARTING, State.WAITING):
            self.stall = None
            self._enter_working_state()
            self.destination.on_written(self.name)  # Its webhooks have waited for this diagnose.
        if live.pending != was:
            live.on_change(live)
        self.changed.notify()

    def advanced(self) -> None:
        """Notes that work was stored, which ends any backoff and returns the stream to a working state."""
        self.advances += 1
        self.moves += 1
        self._enter_working_state()

    async def apply(self, first: Confirmed, feed: Feed) -> None:
        """Applies pages in one transaction. In a backlog the feed adds more, since a commit rewrites whole indexes."""

        def store(transaction: Transaction) -> None:
            linger = partial(self._linger, self.now_millis())
            self._apply_step(transaction, first)
            while pages := feed.more(linger):
                self._apply_step(transaction, pages)

        await self.write(store)
        self.advanced()

    def _apply_step(self, transaction: Transaction, pages: Confirmed) -> None:
        transaction.apply(step := pages(transaction.records))
        counts: dict[str, Any] = {"events": len(step.changes), "puts": len(step.puts), "removals": len(step.removals)}
        said = "wrote {events:,} events: {puts:,} puts, {removals:,} removals".format(**counts)
        log(logging.DEBUG, "page", said, stream=self.name, position=transaction.progress.position, **counts)

    def _linger(self, began_millis: int, ready: Callable[[], object]) -> bool:
        """Waits briefly for more pages, and returns whether the open transaction may take them."""
        young = 0 <= self.now_millis() - began_millis < TRANSACTION_MILLIS
        return young and self.destination.writes.linger(ready, LINGER_SECONDS)

    async def commit(self) -> None:
        """Moves the server's checkpoint to the stored witness.

        That is durable, so the checkpoint is never ahead of it.
        """
        if self.checkpoint and self.uncommitted():
            full_page = self.checkpoint.page_behind(self.progress.point)
            self.pace.trying()
            self.commit_unanswered = True
            receipt = await self.checkpoint.commit(self.progress.point)
            self.commit_unanswered = False
            self.pace.committed(full_page=full_page)
            await self.write(lambda transaction: transaction.update(receipt=receipt))
            self.live.commits += 1

    async def halt(self, halt: Halt) -> None:
        """Shows the halt at once, and then stores it."""
        self.live.enter(State.HALTED, halt)
        await self.write(lambda transaction: transaction.halt(halt))

    def set_stall(self, cause: ConsumerError | None) -> None:
        """Shows the stream as retrying while something is stuck without failing. A `cause` of None ends that."""
        shown = self.stall is not None and self.live.trouble is self.stall
        self.stall = cause
        if cause and (shown or self.live.state in WORKING):
            self.live.enter(State.RETRYING, cause)
        elif shown:
            self._enter_working_state()

    def _enter_working_state(self) -> None:
        if not (self.progress.halt or self.stall):
            self.live.enter(State.FOLLOWING if self.progress.loaded else State.LOADING)

    def _held(self) -> Writer:
        if self.writer is None:
            raise Fenced(f"This process is not the writer of {self.name}.")
        return self.writer

    def _run(self, job: Callable[[], T]) -> Awaitable[T]:
        return self._serialised(lambda: self.destination.writes.submit(job))

    async def _serialised(self, submit: Callable[[], "asyncio.Future[T]"]) -> T:
        """Runs one write at a time. A write finishes even if its caller is cancelled, and the next waits for it."""
        await self._lock.acquire()
        self.queued_at = monotonic()
        future = submit()
        future.add_done_callback(self._written)
        return await asyncio.shield(future)

    def _written(self, future: "asyncio.Future[T]") -> None:
        """Takes up the progress that a finished write has stored, and lets the next write begin."""
        if not future.exception() and self.running_since is not None:  # This also marks an error as seen.
            self.destination.written_at = monotonic()
        self.queued_at = self.running_since = None
        if self.writer:
            self.live.changes_applied += self.writer.progress.changes - self.progress.changes
            self.live.progress = self.writer.progress
        self._lock.release()
        self.changed.notify()
        self.destination.on_written(self.name)


async def find_halt(stream: Stream) -> Halt | None:
    """Diagnoses the stored witness, and returns the halt that this finds, if any.

    Raises `Blocked` or `Waiting` if the diagnose cannot be made.
    """
    await stream.stored()
    for _ in range(DIAGNOSE_TRIES):
        stream.require_binding()
        point = stream.progress.point
        try:
            await stream.source.diagnose(point)
            return None
        except Halt as halt:
            found = halt
        await stream.stored()
        if stream.progress.point == point:  # Otherwise a worker's commit has overtaken what we read.
            break
    return found


async def require_healthy(stream: Stream) -> None:
    """Raises if the stream is halted or blocked, or if a diagnose would halt it."""
    row = await stream.stored()
    if obstacle := stream.progress.obstacle:
        raise obstacle.error()
    if row.state == State.BLOCKED:  # A missing handler is the only block that is not stored.
        raise Blocked(Reason(row.report.reason or ""), row.report.seen or "", advice=row.report.advice)
    if found := await find_halt(stream):
        raise found
