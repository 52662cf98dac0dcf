"""Tells systemd that the worker is up, how its streams are, and that it is not stuck. See sd_notify(3)."""

import asyncio
import contextlib
import os
import socket

from consumer.base.hints import completed
from consumer.base.runtime import forever
from consumer.base.text import printable
from consumer.ops.worker import Worker, tally

STATUS_SECONDS = 5.0
SETTLE_SECONDS = 1


async def keep_informed(worker: Worker) -> None:
    """It runs on the worker's own event loop, so a loop that stalls starves the watchdog too."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return await forever()
    if not worker.ready():
        # A destination that is refused ends the process meanwhile, and fails `systemctl start`.
        # One that is only unreachable is retried, and must not hold up the boot.
        await asyncio.sleep(SETTLE_SECONDS)
    notify(address, "READY=1")
    try:
        while True:
            notify(address, f"STATUS={summary(worker)}")
            if worker.responsive():
                notify(address, "WATCHDOG=1")
            await asyncio.sleep(interval_seconds())
    finally:
        notify(address, "STOPPING=1")


def summary(worker: Worker) -> str:
    if error := worker.destination_error():
        return f"Cannot reach the destination. {printable(completed(error))}"  # a newline would start another notice
    counts = ", ".join(
        f"{count} {state}" for state, count in tally(live.state for live in worker.live_statuses()).items()
    )
    return f"Streams: {counts}" if counts else "Starting"


def interval_seconds() -> float:
    micros = os.environ.get("WATCHDOG_USEC", "")
    return min(STATUS_SECONDS, int(micros) / 4e6) if micros.isdecimal() and int(micros) else STATUS_SECONDS


def notify(address: str, notice: str) -> None:
    """Never waits or fails: a supervisor that misses a notice acts on that by itself."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.sendto(notice.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address)
