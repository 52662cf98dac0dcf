"""Lets another process control a running sandbox.

`Control` serves the routes under /sandbox/, and `Remote` calls them.
Each route is a POST. Its JSON members are the fields of the `Command` subclass that has the route's name.
"""

import secrets
import shlex
import time
from contextlib import closing
from hashlib import sha256
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ..qilbee.partition import Mix
from ..qilbee.state import State
from ..server import CONTROL_PREFIX, HOST
from ..service import Refusal, Reply, Request, Service
from ..steamcall.history import History
from .world import Directory, Pacer, SandboxError, Source, World

Count = Annotated[int, Meta(ge=0)]
Amount = Annotated[float, Meta(ge=0)]


class Control(Service):
    def __init__(self, world: World) -> None:
        super().__init__()
        self.world = world
        self.token = secrets.token_urlsafe()
        self.pacer = Pacer(world.write_one)
        self.saved: tuple[State, History] | None = None
        self.own_cpu_seconds = 0.0

    def answer(self, request: Request) -> Reply:
        if request.headers.get("authorization") != f"Bearer {self.token}":
            raise Refusal(401, "unauthorized", "The token is not this sandbox's.")
        kind = COMMANDS.get(request.path.removeprefix(CONTROL_PREFIX))
        if kind is None or request.method != "POST":
            raise Refusal(404, "not_found", f"The control routes are POSTs to: {', '.join(COMMANDS)}.")
        try:
            command = msgspec.json.decode(request.body or b"{}", type=kind)
        except msgspec.DecodeError as error:
            raise Refusal(400, "invalid_request", f"{error}.") from None
        started = time.thread_time()
        result = command.run(self)
        self.own_cpu_seconds += time.thread_time() - started
        return Reply(200, {"content-type": "application/json"}, msgspec.json.encode(result))

    def error_reply(self, refusal: Refusal) -> Reply:
        body = msgspec.json.encode({"error": refusal.error})
        return Reply(refusal.status, {"content-type": "application/json"}, body)


class Command(msgspec.Struct, forbid_unknown_fields=True):
    agent_id: str = "clerk"

    def run(self, control: Control) -> dict[str, Any]:
        """Runs the command. Every answer includes the tip of each source that is served."""
        world = control.world
        tips = {
            "qilbeedb": world.qilbee.partition(agent_id=self.agent_id).tip,
            "steamcall": world.steamcall.tip,
        }
        return {"tips": {source: tips[source] for source in world.servers}}


class Write(Command):
    count: Count = 1
    source: Source | None = None  # None means each source that is served
    mix: Mix | None = None
    words: Count = 50
    embedding: Count = 0
    chinese: bool = False
    valid_until_millis: int | None = None

    def run(self, control: Control) -> dict[str, Any]:
        world, written = control.world, []
        if self.source and self.source not in world.servers:
            message = f"This sandbox does not serve {self.source}. Start it with --source both."
            raise Refusal(409, "not_served", message)
        sources = [self.source] if self.source else list(world.servers)
        if "qilbeedb" in sources:
            partition = world.qilbee.partition(agent_id=self.agent_id)
            written = partition.write(
                self.count,
                self.mix or world.mix,
                self.words,
                embedding=self.embedding,
                chinese=self.chinese,
                valid_until_millis=self.valid_until_millis,
            )
            partition.prepare_scan()
        if "steamcall" in sources:
            world.steamcall.write(self.count)
        return super().run(control) | {"first_record_id": written[0] if written else None}


class Delete(Command, kw_only=True):
    record_id: str

    def run(self, control: Control) -> dict[str, Any]:
        control.world.qilbee.partition(agent_id=self.agent_id).delete(self.record_id)
        return super().run(control)


class Activate(Command):
    baseline: Count = 0

    def run(self, control: Control) -> dict[str, Any]:
        control.world.qilbee.partition(agent_id=self.agent_id).activate(self.baseline)
        return super().run(control)


class Settings(Command):
    """Changes the settings that are given, and leaves the others as they are."""

    latency_ms: Amount | None = None
    read_slots: Count | None = None
    read_ms: Amount | None = None
    rate: Amount | None = None
    mix: Mix | None = None
    rate_agents: list[str] | None = None  # the agents whose partitions get the steady writes

    def run(self, control: Control) -> dict[str, Any]:
        world = control.world
        if self.latency_ms is not None:
            for server in world.servers.values():
                server.latency = self.latency_ms / 1000
        if self.read_slots is not None:
            world.qilbee.limits.read_slots = self.read_slots
        if self.read_ms is not None:
            world.qilbee.limits.read_seconds = self.read_ms / 1000
        if self.rate_agents is not None:
            world.write_steadily_to(self.rate_agents)
        world.mix = self.mix or world.mix
        if self.rate is not None:
            control.pacer.set_rate(self.rate)
        return super().run(control)


class Backup(Command):
    def run(self, control: Control) -> dict[str, Any]:
        control.saved = control.world.qilbee.backup(), control.world.steamcall.backup()
        return super().run(control)


class Restore(Command):
    keep_checkpoints: bool = False

    def run(self, control: Control) -> dict[str, Any]:
        if control.saved is None:
            raise Refusal(409, "no_backup", "There is no backup yet. Take one with `consumer sandbox backup`.")
        world = control.world
        # Both locks are held, so that no connection carries answers from both histories.
        with world.qilbee.lock, world.steamcall.lock:
            world.qilbee.restore(control.saved[0], self.keep_checkpoints)
            world.steamcall.restore(control.saved[1])
            for server in world.servers.values():
                server.drop_connections()
            return super().run(control)


class Stats(Command):
    records: bool = True  # counting and hashing a million records takes seconds

    def run(self, control: Control) -> dict[str, Any]:
        world = control.world
        stats = super().run(control)
        stats["cpu_seconds"] = time.process_time() - control.own_cpu_seconds
        stats["urls"] = {source: server.url for source, server in world.servers.items()}
        stats["peak_batch_reads"] = world.qilbee.peak_batch_reads
        stats["seconds_two_slots_held"] = world.qilbee.seconds_two_slots_held
        stats["refreshes"] = len(world.steamcall.history.refreshes)
        with world.qilbee.lock, world.steamcall.lock:
            stats["counts"] = dict(world.qilbee.counts + world.steamcall.counts)
        if self.records:
            visible, digest = world.qilbee.partition(agent_id=self.agent_id).visible(), sha256()
            for text in visible.values():
                digest.update(text.encode() + b"\n")
            stats |= {"visible": len(visible), "digest": digest.hexdigest()}
        return stats


COMMANDS: dict[str, type[Command]] = {
    kind.__name__.lower(): kind for kind in (Write, Delete, Activate, Settings, Backup, Restore, Stats)
}


class Remote:
    """Calls the control routes of the sandbox that is running in a directory."""

    def __init__(self, directory: Path | str, timeout: float = 600) -> None:
        self._directory = Directory(Path(directory))
        self._timeout = timeout

    def call(self, route: str, **members: object) -> dict[str, Any]:
        """Posts `members` to a route and returns the answer. Raises `SandboxError` if that fails."""
        manifest = self._directory.manifest()
        if manifest.port is None:
            raise self._not_running()
        headers = {"authorization": f"Bearer {manifest.token}", "content-type": "application/json"}
        try:
            with closing(HTTPConnection(HOST, manifest.port, timeout=self._timeout)) as connection:
                connection.request("POST", CONTROL_PREFIX + route, msgspec.json.encode(members), headers)
                response = connection.getresponse()
                answer: dict[str, Any] = msgspec.json.decode(response.read(), type=dict)
            if response.status == 200:
                return answer
            message = answer["error"]["message"]
        except TimeoutError:
            raise SandboxError(f"The sandbox in {self._directory.path} does not answer. Restart it.") from None
        except (OSError, HTTPException, msgspec.DecodeError, KeyError, TypeError):
            raise self._not_running() from None
        # After a kill the manifest is stale, and its port may be another sandbox's by now.
        raise self._not_running() if response.status == 401 else SandboxError(message)

    def is_running(self) -> bool:
        try:
            return "tips" in self.call("settings")
        except SandboxError:
            return False

    def _not_running(self) -> SandboxError:
        path = self._directory.path
        return SandboxError(
            f"No sandbox is running in {path}. "
            f"Start one with `consumer sandbox --dir {shlex.quote(str(path))}`, "
            "or name its directory with --dir."
        )
