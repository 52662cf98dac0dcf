"""A fleet's life: forty agents, one more, a restore, and a move."""

import pytest

from tests.groups.support import agent, discover, grouped, member, until_mirrored
from tests.moving.conftest import mover  # noqa: F401
from tests.support import eventually

ALL = "support.*"


def states(world):
    return dict(world.rows("SELECT state, count(*) FROM stream_status GROUP BY state"))


def texts(world):
    return sorted(world.rows("SELECT stream, content FROM memories"))


@pytest.mark.slow
def test_forty_agents_and_one_more_survive_a_restore_and_a_move(world, mover):  # noqa: F811
    sources = grouped(world, 40)
    discover(world)
    worker = world.start()
    sources[member(40)] = agent(world, "clerk-40")
    assert [it["stream"] for it in discover(world)["added"]] == [member(40)]
    until_mirrored(world, sources)

    backup = world.qilbee.backup()
    for name, source in sources.items():
        changed, deleted, _ = source.visible()
        source.create(f"a lost create of {name}")
        source.update(changed, "a lost update")
        source.delete(deleted)
    until_mirrored(world, sources)
    written = texts(world)
    world.restore(backup)
    eventually(lambda: states(world) == {"halted": 41}, 60, 0.1)
    world.run("reconcile", ALL, "--allow-revived", "--apply", "--evidence", "INC-1")
    assert "41 creates, 41 updates, 0 reviews, 41 deletes" in (
        world.run("put-back", ALL, "--apply", "--key-file", "writer.key").out
    )
    until_mirrored(world, sources)
    assert texts(world) == written
    assert worker.stop().code == 0

    mover.run()
    mover.use(mover.target)
    assert not world.once().logs("halted")
    assert texts(world) == written


def test_a_restore_during_a_move_halts_only_the_member_that_lost_writes(world, mover):  # noqa: F811
    sources = grouped(world, 2)
    discover(world)
    world.once()
    backup = world.qilbee.backup()
    sources[member(1)].write(10, "creates")
    world.once()
    moving = world.start(*mover.command)
    world.restore(backup)
    assert moving.wait().code == 0
    mover.use(mover.target)
    world.once(code=3)
    assert world.state(member(1)) == ("halted", "history_incompatible")
    assert len(world.mirror(member(1))) == 13 and world.state(member(0))[0] != "halted"
