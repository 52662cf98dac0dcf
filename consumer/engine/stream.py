"""A stream's handle on the destination, joined to its source: what every job on one stream works with."""

import logging
from collections.abc import Callable
from typing import Any

from consumer.base.backoff import Backoff
from consumer.base.logs import log
from consumer.base.runtime import off_loop
from consumer.engine.handle import Destination, StreamHandle
from consumer.engine.live import WORKING
from consumer.engine.pacing import CommitPace
from consumer.errors import Halt
from consumer.model import Indexing, Verdict
from consumer.ports import Checkpointed, Confirmed, OpenFeed, Source, Verifiable
from consumer.reasons import State, explain
from consumer.sources import registry
from consumer.store.transaction import Handler, Transaction

FRESH_MILLIS = 5000


class Stream(StreamHandle):
    def __init__(self, destination: Destination, name: str, source: Source, handler: Handler | None = None) -> None:
        super().__init__(destination, name, handler)
        self.source, self.descriptor = source, registry.descriptor(source.kind)
        self.checkpoint = source if isinstance(source, Checkpointed) else None
        self.verifier = source if isinstance(source, Verifiable) else None
        self.live.source, self.live.server = source.kind, source.server
        self.clock = destination.clocks[source.server]
        self.indexing: Indexing = "words"  # as its settings ask
        self.advances = 0  # counts successes that show an error to be over, and so reset the backoff
        self.stall: str | None = None
        self.moves = 0  # counts work done, for `run --once` to tell that it is not stuck
        self.pace = CommitPace(self.checkpoint.commit_seconds if self.checkpoint else None)
        self.commit_unanswered = False  # then only a diagnose can tell where the checkpoint is
        self.on_scan: Callable[[float | None], None] = lambda fraction: None

    def backoff(self) -> Backoff:
        return Backoff(self.destination.runtime.random, lambda: self.advances)

    async def key_changed(self) -> bool:
        return await off_loop(self.destination.runtime, self.source.key.changed)

    def uncommitted(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.uncommitted(self.progress.point)

    def commit_due(self) -> bool:
        if not (self.checkpoint and self.uncommitted()):
            return False
        return not self.pace.seconds_to_token() or self.checkpoint.page_behind(self.progress.point)

    def now_millis(self) -> int:
        return self.destination.now_millis()

    def short_of_memory(self) -> bool:
        on_server = self.destination.database.writers > 1  # its driver takes 10 MB
        return bool(on_server or self.live.targets or self.progress.verify_due)

    async def source_millis(self) -> int:
        return await self.clock.millis(self.source)

    def caught_up(self, at_millis: int) -> None:
        was = self.live.verified_millis
        if was is None or not at_millis <= was <= self.now_millis():  # only a clock that stepped takes it back
            self.live.verified_millis = at_millis
        if was is None or at_millis - was > FRESH_MILLIS:  # readers need not wait for the next heartbeat
            self.live.on_change(self.live)

    def require_binding(self) -> None:
        self.progress.require_binding(self.source.binding)

    async def diagnose(self) -> OpenFeed:
        """Raises unless the server's history holds the stored witness."""
        self.require_binding()
        verdict, open_feed = await self.source.diagnose(self.progress.point)
        self.diagnosed(verdict)
        return open_feed

    def diagnosed(self, verdict: Verdict) -> None:
        live, was = self.live, self.live.pending
        live.pending, live.lag_seconds = verdict.pending, verdict.lag_seconds
        # After an error a clean diagnose is not enough: the state holds until something gets done.
        if verdict.idle and (live.state in WORKING or not self.commit_due()):
            self.advances += 1
            self._enter_working_state()
        elif live.state in (State.STARTING, State.WAITING):
            self.stall = None
            self._enter_working_state()
            self.destination.on_written(self.name)  # its webhooks have waited for this diagnose
        if live.pending != was:
            live.on_change(live)
        self.changed.notify()

    def advanced(self) -> None:
        self.advances += 1
        self.moves += 1
        self._enter_working_state()

    async def apply(self, pages: Confirmed) -> None:
        def store(transaction: Transaction) -> dict[str, Any]:
            transaction.apply(step := pages(transaction.records))
            return {"events": len(step.changes), "puts": len(step.puts), "removals": len(step.removals)}

        counts = await self.write(store)
        said = "applied {events:,} events: {puts:,} puts, {removals:,} removals".format(**counts)
        log(logging.DEBUG, "page", said, stream=self.name, position=self.progress.position, **counts)
        self.advanced()

    async def commit(self) -> None:
        """The witness is durable by now, so the server's checkpoint never passes it."""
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
        message = explain(self.name, halt.reason, halt.message)

        def store(transaction: Transaction) -> None:
            transaction.halt(halt.reason, message, needs_reconcile=halt.needs_reconcile)

        self.live.enter(State.HALTED, halt.reason, message)
        await self.write(store)

    def set_stall(self, cause: str | None) -> None:
        """While something is stuck without failing, the stream shows as retrying, with that cause."""
        shown = self.stall is not None and self.live.message == self.stall
        self.stall = cause
        if cause and (shown or self.live.state in WORKING):
            self.live.enter(State.RETRYING, None, cause)
        elif shown:
            self._enter_working_state()

    def _enter_working_state(self) -> None:
        if not (self.progress.halt or self.stall):
            self.live.enter(State.FOLLOWING if self.progress.loaded else State.LOADING)
