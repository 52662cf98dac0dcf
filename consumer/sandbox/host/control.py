"""The routes under /sandbox/, by which another process steers a running sandbox.

Each is a POST whose JSON members are the fields of the class that has its name.
"""

import secrets
import time
from hashlib import sha256
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ..qilbee.state import State
from ..qilbee.workload import Mix
from ..reply import Refusal, Reply, Request
from ..server import CONTROL_PREFIX
from ..service import Service
from ..steamcall.history import History
from .options import Source
from .pacer import Pacer
from .world import World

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
        kind = ORDERS.get(request.path.removeprefix(CONTROL_PREFIX))
        if kind is None or request.method != "POST":
            raise Refusal(404, "not_found", f"The control routes are POSTs to: {', '.join(ORDERS)}.")
        try:
            order = msgspec.json.decode(request.body or b"{}", type=kind)
        except msgspec.DecodeError as error:
            raise Refusal(400, "invalid_request", f"{error}.") from None
        started = time.thread_time()
        result = order.carry_out(self)
        self.own_cpu_seconds += time.thread_time() - started
        return Reply(200, {"content-type": "application/json"}, msgspec.json.encode(result))

    def error_reply(self, refusal: Refusal) -> Reply:
        body = msgspec.json.encode({"error": refusal.error})
        return Reply(refusal.status, {"content-type": "application/json"}, body)


class Order(msgspec.Struct, forbid_unknown_fields=True):
    agent_id: str = "clerk"

    def carry_out(self, control: Control) -> dict[str, Any]:
        """Every answer holds the tip of each source that is served."""
        world = control.world
        tips = {
            "qilbeedb": world.qilbee.partition(agent_id=self.agent_id).tip,
            "steamcall": world.steamcall.tip,
        }
        return {"tips": {source: tips[source] for source in world.servers}}


class Write(Order):
    count: Count = 1
    source: Source | None = None  # None means each source that is served
    mix: Mix | None = None
    words: Count = 50
    embedding: Count = 0
    chinese: bool = False
    valid_until_millis: int | None = None

    def carry_out(self, control: Control) -> dict[str, Any]:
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
        return super().carry_out(control) | {"first_record_id": written[0] if written else None}


class Delete(Order, kw_only=True):
    record_id: str

    def carry_out(self, control: Control) -> dict[str, Any]:
        control.world.qilbee.partition(agent_id=self.agent_id).delete(self.record_id)
        return super().carry_out(control)


class Activate(Order):
    baseline: Count = 0

    def carry_out(self, control: Control) -> dict[str, Any]:
        control.world.qilbee.partition(agent_id=self.agent_id).activate(self.baseline)
        return super().carry_out(control)


class Settings(Order):
    """What is left out stays as it is."""

    latency_ms: Amount | None = None
    read_slots: Count | None = None
    read_ms: Amount | None = None
    rate: Amount | None = None
    mix: Mix | None = None
    rate_agents: list[str] | None = None  # whose partitions get the steady writes

    def carry_out(self, control: Control) -> dict[str, Any]:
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
        return super().carry_out(control)


class Backup(Order):
    def carry_out(self, control: Control) -> dict[str, Any]:
        control.saved = control.world.qilbee.backup(), control.world.steamcall.backup()
        return super().carry_out(control)


class Restore(Order):
    keep_checkpoints: bool = False

    def carry_out(self, control: Control) -> dict[str, Any]:
        if control.saved is None:
            raise Refusal(409, "no_backup", "There is no backup yet. Take one with `consumer sandbox backup`.")
        world = control.world
        # Under both locks, so that no connection carries answers from both histories.
        with world.qilbee.lock, world.steamcall.lock:
            world.qilbee.restore(control.saved[0], self.keep_checkpoints)
            world.steamcall.restore(control.saved[1])
            for server in world.servers.values():
                server.drop_connections()
            return super().carry_out(control)


class Stats(Order):
    records: bool = True  # counting and hashing a million records takes seconds

    def carry_out(self, control: Control) -> dict[str, Any]:
        world = control.world
        stats = super().carry_out(control)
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


ORDERS: dict[str, type[Order]] = {
    kind.__name__.lower(): kind for kind in (Write, Delete, Activate, Settings, Backup, Restore, Stats)
}
