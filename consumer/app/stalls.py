"""Finds streams that wait on something stuck. No error reaches those, so they would go on showing `following`."""

import asyncio
from collections.abc import Callable, Collection
from functools import partial

from consumer.base.runtime import monotonic, off_loop
from consumer.base.text import listed
from consumer.engine.leases import Leases, StaleTimer
from consumer.engine.stream import Stream
from consumer.net.network import Network
from consumer.store.sqlite import late_reports

CHECK_SECONDS = 1
WRITE_SECONDS = 10  # twice the time between heartbeats
LOCKED = "Look for a program that holds a lock on the mirror, and check its disk. Next: run `consumer doctor`."


async def watch_stalls(streams: Callable[[], Collection[Stream]], leases: Leases, network: Network) -> None:
    destination, timer, started = leases.destination, StaleTimer(), monotonic()
    runtime, database = destination.runtime, destination.database

    def overdue(since: float | None) -> bool:
        return since is not None and monotonic() - max(since, started) > WRITE_SECONDS

    def server_stall(stream: Stream) -> str | None:
        """Streams share a server's connections, so most are still queued when the first request times out."""
        quiet = timer.seconds(stream.name, (stream.writer, stream.advances))
        timeout = network.timeouts.get(stream.source.server)
        if timeout and quiet >= max(timeout.seconds, monotonic() - timeout.at):
            return f"{timeout.message} This stream waits for the same server. Next: run `consumer doctor`."
        return None

    was_late = True  # a worker that was killed may have left its reports behind
    while True:
        await asyncio.sleep(CHECK_SECONDS)
        writers = [stream for stream in streams() if stream.writer]
        stuck = [stream for stream in writers if overdue(stream.running_since)]
        none_written, late = overdue(destination.written_at), overdue(destination.heartbeat_at)
        cause = leases.error or write_stall(database.label, stuck)
        for stream in writers:
            waits = stream in stuck or (none_written and (late or overdue(stream.queued_at)))
            stream.set_stall(server_stall(stream) or (cause if waits else None))
        if late:
            reports = {writer.owner: stream.live.report() for stream in writers if (writer := stream.writer)}
            await off_loop(runtime, partial(late_reports.save, database, reports, destination.now_millis()))
        elif was_late:
            await off_loop(runtime, partial(late_reports.clear, database))
        was_late = late


def write_stall(label: str, stuck: list[Stream]) -> str:
    said = f"A write to {label} has not finished in {WRITE_SECONDS} s."
    if handled := [stream.name for stream in stuck if stream.handler]:
        return (
            f"{said} The handler of {listed(handled)} probably hangs, or waits for a lock. "
            "Next: give whatever it waits for a timeout, and restart the worker."
        )
    return f"{said} {LOCKED}"
