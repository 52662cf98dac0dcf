"""Runs the process behind `consumer run`.

It adds signals, reloads, systemd's notices and the exit code to a `Service`.
"""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from consumer.app.fleet import CONFIG_FILES, Fleet
from consumer.app.service import PULSE_SECONDS, Service
from consumer.base.logs import log
from consumer.base.runtime import forever, monotonic, off_loop, race
from consumer.config import Config, load
from consumer.errors import ConsumerError, exit_code_of
from consumer.reasons import State
from consumer.store import use_mirror_for_temporary_files
from consumer.text import completed, listed, printable


class RestartWatch:
    """Finds the changes that a reload cannot apply, because they need a restart. Its methods read files."""

    def __init__(self, config: Config) -> None:
        self._config, self._url = config, config.destination_url()
        self._imported: dict[str, object] = {}
        self.changed_modules(config)

    def changes(self, config: Config) -> list[str]:
        """Returns the names of the sections and files that have changed since the start."""
        found = [f"[{name}]" for name in ("destination", "ops") if getattr(config, name) != getattr(self._config, name)]
        if "[destination]" not in found and config.destination_url() != self._url:
            found.append(str(config.destination.url_file))
        return found + self.changed_modules(config)

    def changed_modules(self, config: Config) -> list[str]:
        """Returns the imported files that have changed since this first saw them.

        It looks at the packages of handlers and sinks, and at whatever else was imported from the config's folder.
        """
        named = [it.handler for it in (*config.streams.values(), *config.groups.values())]
        named += [it.sink for it in config.sinks.values()]
        packages = {name.partition(":")[0].partition(".")[0] for name in named if name}
        changed = []
        for name, module in list(sys.modules.items()) if packages else ():
            path = getattr(module, "__file__", None) or ""
            if path and (name.partition(".")[0] in packages or os.path.dirname(path) == str(config.folder)):
                content = None
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    content = hash(file.read())
                if self._imported.setdefault(path, content) != content:
                    changed.append(path)
        return changed


EXIT_SECONDS = 3
ONCE_PATIENCE_SECONDS = 60
ONCE_PATIENCE_ANSWERS = 20  # These are added, since a page takes several requests however slow they are.


async def run(path: Path, patterns: Sequence[str], *, once: bool) -> int:
    """Runs the worker until a signal stops it, or with `once` until it has caught up. Returns the exit code."""
    loop, stopping, reloading = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    service = Service(load(path), patterns, once=once)
    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    loop.add_signal_handler(signal.SIGINT, stopping.set)
    loop.add_signal_handler(signal.SIGHUP, reloading.set)
    service.check_config()
    use_mirror_for_temporary_files(service.config.destination_url())
    if once:
        jobs = [service.run(Fleet.caught_up), until_stalled(service)]
    else:
        reload = partial(keep_reloading, service, path, RestartWatch(service.config), reloading)
        jobs = [service.run(reload), service.publish(listen=True), inform_systemd(service)]
    code = 1
    try:
        await race(*jobs, until_signalled(stopping, once=once))
        code = int(once) if stopping.is_set() else outcome(service)
    finally:
        exit_within(EXIT_SECONDS, code)
        await service.close()
    return code


async def keep_reloading(
    service: Service, path: Path, watch: RestartWatch, reloading: asyncio.Event, fleet: Fleet
) -> None:
    """Applies the config again each time that `reloading` is set. After a bad config, the old one stays in force."""
    while await reloading.wait():
        reloading.clear()
        try:
            config = await off_loop(service.runtime, partial(load, path), CONFIG_FILES)
            changed = await off_loop(service.runtime, partial(watch.changes, config), CONFIG_FILES)
            await fleet.configure(config)
            # The new config may have imported more modules, and the watch must see them before they change.
            await off_loop(service.runtime, partial(watch.changed_modules, config), CONFIG_FILES)
        except ConsumerError as error:
            service.reload_failures += 1
            log(logging.ERROR, "reload_failed", f"Still running the old config. {error.message}")
            continue
        log(logging.INFO, "reloaded", f"reloaded the config: {len(fleet.streams)} streams")
        if changed:
            log(logging.WARNING, "restart_needed", f"The changes to {listed(changed)} need a restart.")


async def until_signalled(stopping: asyncio.Event, *, once: bool) -> None:
    """Waits for a signal to stop. A `--once` then exits 1, since 0 would say that the mirror has caught up."""
    await stopping.wait()
    if once:
        log(logging.WARNING, "interrupted", "Stopped before it had caught up. Nothing is lost: run it again.")
    exit_within(EXIT_SECONDS, int(once))


async def until_stalled(service: Service) -> None:
    """Ends a `--once` that has made no progress for a minute. It raises unless a halt or a block explains that."""
    seen, since, network = 0, monotonic(), service.network
    while monotonic() - since < ONCE_PATIENCE_SECONDS + ONCE_PATIENCE_ANSWERS * network.slowest_answer_seconds:
        await asyncio.sleep(PULSE_SECONDS)
        moves = service.fleet.moves() if service.fleet else 0
        if moves != seen or service.runtime.in_long_job():
            seen, since = moves, monotonic()
    if not exit_code_of({live.state for live in service.live_statuses()}):
        stuck = [f"{live.name} is {live.state}. " for live in service.live_statuses() if live.state != State.STOPPED]
        raise ConsumerError(
            f"Nothing has moved for a minute. {''.join(stuck)}See the log above, or run `consumer doctor`."
        )


def outcome(service: Service) -> int:
    """Returns the exit code of a `--once` that has ended by itself."""
    states = {live.state for live in service.live_statuses()}
    undiscovered = service.fleet and service.fleet.discovery and service.fleet.discovery.error
    return exit_code_of(states) or (undiscovered.exit_code if undiscovered else int(State.WAITING in states))


def exit_within(seconds: float, code: int) -> None:
    """Ends the process even if a handler or a disk hangs. That is safe: a transaction lands whole or not at all."""
    timer = threading.Timer(seconds, os._exit, [code])
    timer.daemon = True
    timer.start()


STATUS_SECONDS = 5.0
SETTLE_SECONDS = 1


async def inform_systemd(service: Service) -> None:
    """Sends systemd the worker's status and its watchdog notices.

    It runs on the worker's own event loop, so if that loop stalls, the notices stop and systemd restarts the worker.
    """
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return await forever()
    await service.until_attempted()
    if not service.ready():
        # A destination that is refused ends the process meanwhile, and fails `systemctl start`.
        # One that is only unreachable is retried, and must not hold up the boot.
        await asyncio.sleep(SETTLE_SECONDS)
    notify(address, "READY=1")
    try:
        while True:
            notify(address, f"STATUS={summary(service)}")
            if service.responsive():
                notify(address, "WATCHDOG=1")
            await asyncio.sleep(interval_seconds())
    finally:
        notify(address, "STOPPING=1")


def summary(service: Service) -> str:
    """Returns the line that `systemctl status` shows."""
    from consumer.ops.overview import tally  # `run --once` needs neither of these.
    from consumer.ops.status import status_of

    if error := service.destination_error():
        return f"Cannot reach the destination. {printable(completed(error))}"  # A newline would start another notice.
    states = tally(status_of(it.name, it.source, it.report(), it.progress).state for it in service.live_statuses())
    counts = ", ".join(f"{count} {state}" for state, count in states.items())
    return f"Streams: {counts}" if counts else "Starting"


def interval_seconds() -> float:
    micros = os.environ.get("WATCHDOG_USEC", "")
    return min(STATUS_SECONDS, int(micros) / 4e6) if micros.isdecimal() and int(micros) else STATUS_SECONDS


def notify(address: str, notice: str) -> None:
    """Sends one notice to systemd. It never waits or fails, since systemd acts on a missed notice by itself."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.sendto(notice.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address)
