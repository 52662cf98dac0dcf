"""Starts a sandbox, and keeps it running until a signal arrives."""

import os
import shlex
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from ..server import Server
from .control import Control, Remote
from .world import CONFIG, Directory, Options, SandboxError, World

__all__ = ["Options", "Remote", "SandboxError", "running", "serve"]


NAMES = {"qilbeedb": "QilbeeDB", "steamcall": "SteamCall"}


@contextmanager
def running(options: Options) -> Iterator[World]:
    """Runs a sandbox during the block. On entry it has its records, is listening, and has written its files."""
    if Remote(options.directory, timeout=2).is_running():
        raise SandboxError(
            f"A sandbox is already running in {options.directory}. Stop it, or choose another directory with --dir."
        )
    directory, world = Directory(options.directory), World(options)
    control = Control(world)
    with ExitStack() as stack:
        for server in world.servers.values():
            server.control = control
            listen(server)
            stack.callback(server.stop)
        files = directory.files_to_write(world.files())
        world.fill()
        stack.callback(control.pacer.set_rate, 0)
        control.pacer.set_rate(options.rate)
        stack.callback(directory.mark_stopped)
        directory.publish(files, world.servers[options.sources[0]].port, control.token)
        yield world


def listen(server: Server) -> None:
    try:
        server.start()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise SandboxError(
            f"Cannot listen on port {server.port}: {cause}. Choose another with --port, or any free one with --port 0."
        ) from None


def serve(options: Options, say: Callable[[str], None]) -> None:
    """Runs a sandbox until SIGINT or SIGTERM."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), running(options) as world:
        say(welcome(world))
        while True:
            time.sleep(1)  # A signal that another thread receives does not interrupt this, so it is short.


def welcome(world: World) -> str:
    """Returns the text that tells the user what is running and what to try next."""
    directory = world.options.directory
    config = directory / CONFIG
    lines = [f"A stand-in {NAMES[source]} is at {server.url}" for source, server in world.servers.items()]
    if config.read_bytes() == world.files()[CONFIG].encode():
        lines.append(f"Wrote {config} and its keys.")
    else:
        lines.append(f"Kept {config}, which has been edited: check its URLs, or delete it and start again.")
    if (directory / "mirror.db").exists():
        lines.append(f"{directory / 'mirror.db'} is from an earlier history: delete it, or expect a halt.")
    where = f"--dir {shlex.quote(str(directory))}"
    return "\n".join(
        [
            *lines,
            "",
            "In another terminal, follow it:",
            f"  consumer run --config {shlex.quote(str(config))}",
            "In a third, rehearse a restore:",
            f"  consumer sandbox backup {where}",
            f"  consumer sandbox write 100 {where}",
            f"  consumer sandbox restore {where}",
            "",
            "Ctrl-C stops the sandbox, and its data goes with it.",
        ]
    )
