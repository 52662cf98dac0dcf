"""Finds streams that wait on something stuck. No error reaches those, so they would go on showing `following`."""

import asyncio
from collections.abc import Callable, Collection

from consumer.base.runtime import monotonic
from consumer.base.text import listed
from consumer.engine.leases import Leases, StaleTimer
from consumer.engine.stream import Stream
from consumer.net.network import Network

CHECK_SECONDS = 1
WRITE_SECONDS = 10  # twice the time between heartbeats
LOCKED = "Look for a program that holds a lock on the mirror, and check its disk. Next: run `consumer doctor`."


async def watch_stalls(streams: Callable[[], Collection[Stream]], leases: Leases, network: Network) -> None:
    destination, timer, started = leases.destination, StaleTimer(), monotonic()

    def overdue(since: float | None) -> bool:
        return since is not None and monotonic() - max(since, started) > WRITE_SECONDS

    def server_stall(stream: Stream) -> str | None:
        """Streams share a server's connections, so most are still queued when the first request times out."""
        quiet = timer.seconds(stream.name, (stream.writer, stream.advances))
        timeout = network.timeouts.get(stream.source.server)
        if timeout and quiet >= max(timeout.seconds, monotonic() - timeout.at):
            return f"{timeout.message} This stream waits for the same server. Next: run `consumer doctor`."
        return None

    while True:
        await asyncio.sleep(CHECK_SECONDS)
        writers = [stream for stream in streams() if stream.writer]
        stuck = [stream for stream in writers if overdue(stream.running_since)]
        none_written = overdue(destination.written_at)
        all_wait = none_written and overdue(destination.heartbeat_at)
        cause = leases.error or write_stall(destination.database.label, stuck)
        for stream in writers:
            waits = all_wait or stream in stuck or (none_written and overdue(stream.queued_at))
            stream.set_stall(server_stall(stream) or (cause if waits else None))


def write_stall(label: str, stuck: list[Stream]) -> str:
    said = f"A write to {label} has not finished in {WRITE_SECONDS} s."
    if handled := [stream.name for stream in stuck if stream.handler]:
        return (
            f"{said} The handler of {listed(handled)} probably hangs, or waits for a lock. "
            "Next: give whatever it waits for a timeout, and restart the worker."
        )
    return f"{said} {LOCKED}"
