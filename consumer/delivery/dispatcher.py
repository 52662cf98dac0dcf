"""Builds the webhooks and sinks of a config, and runs a sender for each stream that they take."""

import asyncio
import contextlib
import itertools
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import partial

from consumer.base.logs import LogOnce
from consumer.base.runtime import race
from consumer.config import Config
from consumer.delivery.plan import RECORDS, Route, Target
from consumer.delivery.sender import POLL_SECONDS, Counts, Sender, SinkSender
from consumer.delivery.sinks.target import SinkTarget
from consumer.delivery.webhook import Webhook
from consumer.engine.destination import Destination
from consumer.engine.stream import Stream
from consumer.errors import Retryable
from consumer.net import Network
from consumer.store import cursors
from consumer.store.cursors import Wanted

IDLE_SECONDS = 60  # With no target, a poll only warns of targets that have left the config.
POLLS_PER_REGISTRATION = 3
STOP_SECONDS = 2


def target_of(config: Config, name: str, network: Network, earlier: Target | None = None) -> Target:
    """Builds the webhook or sink of this name. `earlier` is the one that had the name before a reload."""
    if name in config.sinks:
        return SinkTarget(name, config.sinks[name], config.folder, network.runtime, earlier)
    return Webhook(name, config.webhooks[name], network)


def targets_of(
    config: Config, streams: Iterable[str], network: Network, earlier: Iterable[Target] = ()
) -> dict[Route, Target]:
    """Builds the targets of these streams, and so reads only the secrets that they need.

    `earlier` has the targets that were in use before a reload.
    """
    routes, known = [(it, name) for it in streams for name in config.targets_of(it)], {it.name: it for it in earlier}
    targets = {name: target_of(config, name, network, known.get(name)) for name in dict.fromkeys(n for _, n in routes)}
    return {(stream, name): targets[name] for stream, name in routes}


class Dispatcher:
    """Runs a sender for each stream and target, and wakes it when it has work."""

    def __init__(
        self,
        destination: Destination,
        streams: Mapping[str, Stream],
        targets: Mapping[Route, Target],
        counts: "defaultdict[Route, Counts] | None" = None,
    ) -> None:
        """`counts` are those of the dispatcher that this one replaces in a reload."""
        self._destination, self.targets = destination, targets
        self.counts = defaultdict(Counts) if counts is None else counts
        self._senders: dict[str, dict[str, Sender]] = {name: {} for name in streams}
        for (stream, name), target in targets.items():
            kind = SinkSender if isinstance(target, SinkTarget) else Sender
            self._senders[stream][name] = kind(destination, stream, streams[stream], target, self.counts[stream, name])
        self._all = [sender for senders in self._senders.values() for sender in senders.values()]
        self._log_once = LogOnce()

    @property
    def delivered(self) -> int:
        return sum(counts.delivered for counts in self.counts.values())

    async def register(self) -> None:
        """Gives each new target its cursor. Call it before the streams start, or it may miss their first notice."""
        wanted = [Wanted(*route, it.takes(RECORDS), it.from_now, it.kind) for route, it in self.targets.items()]
        if wanted:
            await self._destination.write(lambda sql: cursors.register(sql, wanted, self._destination.now_millis()))

    async def run(self) -> None:
        """Runs the senders until it is cancelled."""
        self._destination.on_written = self._wake
        await race(self._watch(), *(sender.run() for sender in self._all))

    async def drain(self, *, or_failing: bool = False) -> None:
        """Sends all that waits and is not held, and checks each sink. With `or_failing`, it retries nothing."""
        await self._poll()
        await asyncio.gather(*(sender.drain(or_failing=or_failing) for sender in self._all))

    async def stop(self, written: Collection[str]) -> None:
        """Tells the sinks' readers that the streams which this process wrote have stopped, and closes the sinks."""
        sinks = [it for name in written for it in self._senders[name].values() if isinstance(it, SinkSender)]
        with contextlib.suppress(TimeoutError, Retryable):  # A status that is not replaced lapses by itself.
            async with asyncio.timeout(STOP_SECONDS):
                await asyncio.gather(*(sender.say_stopped() for sender in sinks), return_exceptions=True)
                for target in dict.fromkeys(it for it in self.targets.values() if isinstance(it, SinkTarget)):
                    await target.close()

    def _wake(self, stream: str) -> None:
        for sender in self._senders.get(stream, {}).values():
            sender.woken.set()

    async def _watch(self) -> None:
        """Polls for ever. It also makes a cursor again if a command or a restore of the destination has removed it."""
        for polls in itertools.count(1):
            await self._poll()
            await asyncio.sleep(POLL_SECONDS if self.targets else IDLE_SECONDS)
            if self.targets and polls % POLLS_PER_REGISTRATION == 0:
                with contextlib.suppress(Retryable):
                    if await self._destination.read(partial(cursors.missing, routes=self.targets)):
                        await self.register()

    async def _poll(self) -> None:
        """Wakes each sender whose backoff has ended, or whose stream another process has written.

        One read serves all the senders, so that many idle streams cost little.
        """
        try:
            found = await self._destination.read(partial(cursors.find, streams=self._senders, behind=True))
        except Retryable:  # The streams report a destination that is down.
            return
        behind = {(it.stream.name, it.name): it for it in found}
        for stream, name in self.targets:
            if (sender := self._senders[stream][name]).has_work_due(behind.get((stream, name))):
                sender.woken.set()
        for stream, name in sorted(behind.keys() - self.targets.keys()):
            said = "This config does not send it the stream, so its changes wait. See `consumer outbox`."
            kind = behind[stream, name].kind
            self._log_once(
                logging.WARNING, "webhook_unconfigured", f"{kind} {name}: {said}", stream=stream, webhook=name
            )
