"""Each section of the runbook, run against the trouble that it is for.

A scene causes the trouble and yields. It is resumed at the section's comment line, to do what that tells a person to.
It may first yield the values of the section's own placeholders.
"""

import os
import re
import shlex
import signal

import pytest

from consumer.app import drop
from consumer.reasons import BLOCKS, HALTS
from tests.commands import support
from tests.commands.support import APPLY, blocks, halted, loaded, sections, steamcall_stream, webhook
from tests.effects.support import use_handler
from tests.groups.support import agent, grouped
from tests.store.test_erasure import age, deleted
from tests.support import eventually
from tests.support.world import STREAM

RUNBOOK = sections("runbook.md")
ALERTS = {"Halted", "Blocked", "Worker down", "Not verified", "Backlog growing", "Outbox stuck", "Lost writes"}


def halt(reason):
    def scene(world):
        halted(world, reason)
        (world.folder / "writer.key").write_text(world.qilbee.writer_key)
        yield

    return scene


def recovery_required(world):
    with steamcall_stream(world) as steamcall:
        world.once()
        steamcall.write(5)
        steamcall.expire_events()
        world.once(code=3)
        yield


def reconciling(world):
    loaded(world)
    world.faults.add("/query", status=401)
    world.run(*APPLY, code=4)
    yield


def die_in_mid_drop():
    drop.remove_some = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def dropping(world):
    loaded(world)
    world.run("drop", STREAM, "--yes", before=die_in_mid_drop, code=-signal.SIGKILL)
    assert "consumer drop" in world.run(*APPLY, code=3).err
    world.run("resume", STREAM, code=3)
    yield


def fault(route, code, /, **effects):
    def scene(world):
        loaded(world)
        world.source.write(5, "creates")
        world.faults.add(route, times=None, **effects)
        if code:
            world.once(code=code, before=support.retry_at_once)
        yield
        world.faults.clear()
        yield

    return scene


def storage_inconsistency(world):
    world.faults.add("/audit", code="storage_inconsistency", times=None)
    yield from fault("/diagnose", 3, code="storage_inconsistency")(world)


def handler_failed(world):
    world.stream["handler"] = "mine:apply"
    (world.folder / "mine.py").write_text("def apply(batch, db):\n    raise ValueError('a bug')\n")
    world.source.write(5, "creates")
    world.once(code=3, before=support.retry_at_once)
    yield
    (world.folder / "mine.py").write_text("def apply(batch, db):\n    pass\n")
    yield


def wrong_key(key_of, code=4):
    def scene(world):
        loaded(world)
        world.use_key(key_of(world.qilbee))
        world.once(code=code)
        yield
        world.use_key(world.qilbee.key)
        yield

    return scene


def restored_keys(world):
    loaded(world)
    backup = world.qilbee.backup()
    world.use_key(world.qilbee.issue_key())
    world.restore(backup)
    world.once(code=4)
    yield
    world.use_key(world.qilbee.issue_key())
    yield


def binding_changed(world):
    loaded(world)
    world.stream["scope"]["agent_id"] = "porter"
    world.once(code=4)
    yield
    world.stream["scope"]["agent_id"] = "clerk"
    yield


def unsupported_server(world):
    loaded(world)
    method = world.qilbee.routes.pop(route := "/api/v2/memory/consumers/diagnose")
    world.once(code=4)
    yield
    world.qilbee.routes[route] = method
    yield


def outbox_stuck(world):
    with webhook(world) as receiver:
        world.source.write(10, "creates")
        daemon = world.start()
        eventually(lambda: daemon.logs("webhook_failed"))
        daemon.stop()
        yield
        receiver.status = 204
        yield


def handler_missing(world):
    use_handler(world, "pass")
    loaded(world)
    del world.stream["handler"]
    world.once(code=4)
    yield


def behind(world):
    loaded(world)
    world.source.write(5, "creates")
    yield


def lost_writes(world):
    loaded(world)
    backup = world.qilbee.backup()
    loaded(world)
    world.restore(backup)
    world.run(*APPLY)
    (world.folder / "writer.key").write_text(world.qilbee.writer_key)
    yield


def overdue_erasure(world):
    deleted(world)
    age(world, 25)
    assert "erasure is overdue" in world.run("status").out
    yield


def empty_group(world):
    stream = dict(world.stream)
    grouped(world)
    world.config["streams"][STREAM] = stream
    loaded(world)
    yield
    agent(world, "clerk-1")
    yield


def restored_mirror(world):
    loaded(world)
    backup = world.destination.backup()
    loaded(world)
    world.destination.restore(backup)
    yield


def erasure_request(world):
    """The name is in one record of the source, and in one row that a restore took away."""
    loaded(world)
    record_id = world.source.create("Ada Lovelace lives here")
    backup = world.qilbee.backup()
    lost_id = world.source.create("Ada Lovelace has moved")
    world.once()
    world.restore(backup)
    world.run(*APPLY)
    yield {"ID": lost_id}
    assert lost_id in (world.folder / "kept.jsonl").read_text()
    world.source.delete(record_id)
    try:
        yield
    finally:
        assert not any(
            b"Lovelace" in file.read_bytes() for file in world.folder.glob(f"{world.destination.path.name}*")
        )


def no_journal(world):
    (world.folder / "writer.key").write_text(world.qilbee.writer_key)
    with world.source.unjournaled():
        world.source.create()
    yield


SCENES = {
    **{reason: halt(reason) for reason in support.CAUSES},
    **{scene.__name__: scene for scene in (recovery_required, reconciling, dropping, storage_inconsistency)},
    **{scene.__name__: scene for scene in (handler_failed, binding_changed, unsupported_server, handler_missing)},
    "protocol_violation": fault("/changes", 3, rewrite=lambda answer: answer["page"]["changes"].reverse()),
    "unauthorized": restored_keys,
    "identity_mismatch": wrong_key(lambda qilbee: qilbee.issue_key(tenant="other")),
    "Halted": halt("history_incompatible"),
    "Blocked": restored_keys,
    "Outbox stuck": outbox_stuck,
    "Worker down": wrong_key(lambda _: "", code=2),
    "Not verified": fault("", None, status=502),
    "Backlog growing": behind,
    "Lost writes": lost_writes,
    "Group not growing": empty_group,
    "Erasure overdue": overdue_erasure,
    "Backing up the mirror": restored_mirror,
    "An erasure request": erasure_request,
    "Waiting for a journal": no_journal,
}


def test_every_reason_and_alert_has_a_section():
    assert HALTS.keys() | BLOCKS.keys() | ALERTS <= RUNBOOK.keys()


@pytest.mark.parametrize("heading", RUNBOOK)
def test_a_section_s_commands_lead_back_to_a_sound_mirror(world, heading):
    placeholders = next(scene := SCENES[heading](world)) or {}
    if heading in HALTS | BLOCKS:
        assert world.state()[1] == heading
    [script] = blocks(RUNBOOK[heading], "sh")
    for line in script.splitlines():
        if words := shlex.split(line, comments=True):
            exits = re.search(r"# exits (\d)", line)
            world.run(*(placeholders.get(word, word) for word in words[1:]), code=int(exits[1]) if exits else 0)
        else:
            next(scene)
    if heading == "dropping":
        assert world.rows("SELECT 1 FROM witness_records UNION SELECT 1 FROM witness_streams") == []
    else:
        world.once()
        assert world.rows("SELECT 1 FROM coverage_gaps") or world.mirror() == world.source.visible()
    scene.close()
