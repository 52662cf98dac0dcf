"""A seat in the destination joined to its source: what every job on one stream works with."""

from collections.abc import Callable, Sequence

from consumer.base.runtime import monotonic
from consumer.engine.handle import Destination, StreamHandle
from consumer.engine.live import IN_TOUCH
from consumer.errors import Halt
from consumer.model import Verdict
from consumer.ports import Confirmed, Source
from consumer.reasons import explain
from consumer.store.transaction import Effect, Transaction


class Stream(StreamHandle):
    def __init__(
        self,
        destination: Destination,
        name: str,
        source: Source,
        effects: Sequence[Effect] = (),
        commit_seconds: float = 1,
    ) -> None:
        super().__init__(destination, name, effects)
        self.source, self.commit_seconds = source, commit_seconds
        self.live.source, self.live.server = source.kind, source.server
        self.advances = 0  # counts what shows that a trouble has passed
        self.moves = 0  # counts work done, for `run --once` to tell that it is not stuck
        self.next_commit_at = 0.0
        self.on_scan: Callable[[float | None], None] = lambda fraction: None

    def require_binding(self) -> None:
        self.progress.require_binding(self.source.binding)

    async def diagnose(self) -> None:
        self.require_binding()
        self.verified(await self.source.check(self.progress.point))

    def verified(self, verdict: Verdict) -> None:
        live, was = self.live, self.live.pending
        live.verified_millis = self.destination.now_millis()
        live.pending, live.lag_seconds = verdict.pending, verdict.lag_seconds
        # After trouble a clean diagnose is not enough: the state holds until something gets done.
        if verdict.idle and (live.state in IN_TOUCH or not self.source.uncommitted(self.progress.point)):
            self.advances += 1
            self._enter_working_state()
        elif live.state in ("starting", "waiting"):
            self._enter_working_state()
        if live.pending != was:
            live.on_change(live)
        self.changed.notify()

    def advanced(self) -> None:
        self.advances += 1
        self.moves += 1
        self._enter_working_state()

    async def apply(self, pages: Confirmed) -> None:
        await self.write(lambda transaction: transaction.apply(pages(transaction.records)))
        self.advanced()

    async def commit(self) -> None:
        """The witness is durable by now, so the server's checkpoint never passes it."""
        if self.source.uncommitted(self.progress.point):
            self.next_commit_at = monotonic() + self.commit_seconds
            receipt = await self.source.commit(self.progress.point)
            await self.write(lambda transaction: transaction.update(receipt=receipt))
            self.live.commits += 1

    async def halt(self, halt: Halt) -> None:
        message = explain(self.name, halt.reason, halt.message)

        def store(transaction: Transaction) -> None:
            transaction.halt(halt.reason, message, needs_reconcile=halt.needs_reconcile)

        self.live.enter("halted", halt.reason, message)
        await self.write(store)

    def _enter_working_state(self) -> None:
        if not self.progress.halt:
            self.live.enter("following" if self.progress.loaded else "loading")
