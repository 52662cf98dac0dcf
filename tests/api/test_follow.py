"""`Mirror.follow`, its token, and `stream_for`."""

import asyncio
import contextlib
import shutil
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import psycopg
import pytest

from consumer import Misconfigured, NoStream, Retryable, events
from tests.api.support import Copy, embedded
from tests.commands.support import APPLY, loaded, reader
from tests.engine.support import in_millis
from tests.groups import support as groups
from tests.groups.support import agent, member
from tests.support import eventually
from tests.support.world import STREAM


def actions(found):
    return [(event.action, event.reason) for event in found]


def skip_ahead(monkeypatch, seconds):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + seconds)


@pytest.mark.both
def test_each_events_token_resumes_all_the_streams_at_the_next_event(world, monkeypatch):
    monkeypatch.setattr(events, "PAGE_ENTRIES", 2)
    sources = groups.loaded(world, 3)
    sources[member(1)].delete(gone := min(sources[member(1)].visible()))
    world.once()
    with reader(world) as mirror:
        everything = list(mirror.follow("support.*", timeout=0))
        assert [it.stream for it in everything[:6:2]] == list(sources), "the streams take turns"
        for done, event in enumerate(everything, 1):
            rest = mirror.follow("support.*", after=event.token, timeout=0)
            assert sorted(map(repr, rest)) == sorted(map(repr, everything[done:]))
        for event in everything:
            assert event.record == mirror.get(event.stream, event.record_id)
    assert [(it.record_id, it.reason) for it in everything if it.action == "removal"] == [(gone, "deleted")]
    assert len(everything) == 9


@pytest.mark.both
def test_it_waits_for_a_change_and_for_a_new_member_until_the_mirror_is_closed(world):
    sources, copy = groups.loaded(world, 1), Copy()
    world.start("run")
    with ThreadPoolExecutor(1) as threads, reader(world) as mirror:
        following = threads.submit(lambda: [copy.apply(event) for event in mirror.follow("support.*")])
        sources[member(0)].create()
        sources[member(1)] = agent(world, "clerk-1")
        groups.discover(world)
        eventually(lambda: copy.equals(sources))
    assert len(following.result()) == 7


def test_the_timeout_counts_from_the_last_event(world):
    loaded(world, 2)

    async def slowly(mirror):
        found = []
        async for event in mirror.afollow(STREAM, timeout=0.2):
            found.append(event)
            if len(found) == 2:
                world.source.create(), world.once(), await asyncio.sleep(0.3)
                found.append(time.monotonic())
        return found

    with reader(world) as mirror:
        *_, woken, last = asyncio.run(slowly(mirror))
    assert last.action == "put" and time.monotonic() - woken >= 0.2


def test_a_cancelled_afollow_ends_its_thread(world):
    loaded(world, 1)

    async def cancelled(mirror):
        following = mirror.afollow(STREAM)
        await anext(following)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(following), 0.01)

    with reader(world) as mirror:
        asyncio.run(cancelled(mirror))
        eventually(lambda: "consumer follow" not in [it.name for it in threading.enumerate()])


def test_a_token_keeps_the_streams_that_another_glob_leaves_out(world):
    groups.loaded(world, 2)
    with reader(world) as mirror:
        copy = Copy()
        assert [len(copy.catch_up(mirror, it)) for it in (member(0), [member(1)], "*", "nothing-yet.*")] == [3, 3, 0, 0]


def test_waiting_on_a_glob_that_matches_nothing_is_logged_once(world, caplog):
    loaded(world, 1)
    with reader(world) as mirror:
        assert not list(mirror.follow("suport.*", timeout=0.3))
    assert caplog.messages == ["No stream matches suport.* yet."]


@pytest.mark.both
def test_a_waiting_follower_outlasts_a_restore_of_the_mirror(world):
    loaded(world, 2)
    backup = world.destination.backup()
    world.source.create(), world.once()
    with ThreadPoolExecutor(1) as threads, reader(world) as mirror:
        following = mirror.follow(STREAM)
        list(islice(following, 3))
        waiting = threads.submit(lambda: actions(islice(following, 3)))
        world.destination.restore(backup)
        assert waiting.result(20) == [("reset", None), ("put", None), ("put", None)]


@pytest.mark.postgres
def test_a_follower_that_waits_for_a_restore_holds_no_table_that_the_restore_needs(world):
    """Dropping the schema locks `witness_schema` first. If the two deadlocked, PostgreSQL could end the restore."""
    loaded(world, 2)
    schema, waiters = world.destination.schema, "SELECT 1 FROM pg_locks WHERE NOT granted"
    with ThreadPoolExecutor(1) as threads, reader(world) as mirror:
        with psycopg.connect(world.destination.url) as restoring:
            restoring.execute(f"LOCK {schema}.witness_schema")
            waiting = threads.submit(lambda: actions(islice(mirror.follow(STREAM), 1)))
            eventually(lambda: world.rows(waiters))
            restoring.execute(f"LOCK {schema}.witness_streams NOWAIT")
        assert waiting.result(20) == [("put", None)]


@pytest.mark.postgres
def test_a_follower_that_has_read_waits_while_a_restore_has_yet_to_return_its_privileges(world, cluster, caplog):
    loaded(world, 2)
    give_table = f"ALTER TABLE {world.destination.schema}.witness_streams OWNER TO"
    with ThreadPoolExecutor(1) as threads, reader(world) as mirror:
        following = mirror.follow(STREAM)
        list(islice(following, 2))
        cluster.admin(f"{give_table} admin")
        with pytest.raises(Misconfigured, match="permission denied"):
            next(mirror.follow(STREAM))  # One that has never read may really lack a grant.
        waiting = threads.submit(lambda: actions(islice(following, 1)))
        eventually(lambda: waiting.done() or "permission denied" in caplog.text)
        cluster.admin(f"{give_table} worker")
        world.source.create(), world.once()
        assert waiting.result(20) == [("put", None)]


@pytest.mark.both
def test_a_halt_holds_only_its_own_stream_and_corrections_follow_the_resumption(world):
    world.add_stream("other", "buyer")
    sources, copy = {STREAM: world.source, "other": agent(world, "buyer")}, Copy()
    loaded(world, 3)
    backup = world.qilbee.backup()
    world.source.create("lost, and never read by the follower")
    with reader(world) as mirror:
        copy.catch_up(mirror)
        world.once()
        world.restore(backup)
        sources["other"].create()
        world.once(code=3)
        assert actions(copy.catch_up(mirror)) == [("halted", "history_incompatible"), ("put", None)]
        assert copy.halted == {STREAM} and not copy.catch_up(mirror)
        assert actions(mirror.follow(STREAM, timeout=0)) == [("halted", "history_incompatible")]
        world.run(*APPLY)
        assert actions(copy.catch_up(mirror)) == [("resumed", None), ("removal", "reconciled")]
    assert copy.equals(sources)


@pytest.mark.both
def test_a_restored_mirror_resets_a_caller_who_had_read_only_part_of_the_later_log(world):
    """The restore brings a record back to a position that the caller has passed without seeing it."""
    moved = min(loaded(world, 3))
    source_backup, mirror_backup, copy = world.qilbee.backup(), world.destination.backup(), Copy()
    world.source.update(moved)
    world.once()
    with reader(world) as mirror:
        for event in islice(mirror.follow(STREAM), 2):
            copy.apply(event)
    world.restore(source_backup), world.destination.restore(mirror_backup)
    with reader(world) as mirror:
        assert actions(copy.catch_up(mirror)) == [("reset", None), *[("put", None)] * 3]
    assert copy.equals({STREAM: world.source})


def test_an_open_mirror_notices_that_its_file_was_replaced_or_rebuilt(world):
    ids, copy, backup = loaded(world, 3), Copy(), world.folder / "backup.db"
    with contextlib.closing(sqlite3.connect(backup)) as db:
        world.destination.backup().backup(db)
    later = world.source.create()
    world.once()
    with reader(world) as mirror:
        following = mirror.follow(STREAM, timeout=20)
        assert len(list(islice(following, 4))) == 4
        world.destination.lose(), shutil.move(backup, world.destination.path)
        assert actions(islice(following, 4)) == [("reset", None), *[("put", None)] * 3]
        assert mirror.get(STREAM, later) is None
        copy.catch_up(mirror)
        world.destination.lose(), world.source.delete(ids[0])
        world.once(code=3), world.run(*APPLY)
        assert actions(copy.catch_up(mirror))[0] == ("reset", None)
    assert copy.equals({STREAM: world.source})


@pytest.mark.both
def test_a_dropped_stream_is_reset(world):
    groups.loaded(world, 2)
    with reader(world) as mirror:
        copy = Copy()
        copy.catch_up(mirror)
        following = mirror.follow(member(0), after=copy.token, timeout=0)
        world.run("drop", member(0), "--yes")
        assert actions(following) == [("reset", None)]
        assert [it.stream for it in copy.catch_up(mirror)] == [member(0)] and not copy.catch_up(mirror)
    assert {name: len(it) for name, it in copy.records.items()} == {member(0): 0, member(1): 3}


def test_a_glob_leaves_out_private_streams(world):
    world.add_stream("diary", "clerk")["scope"]["visibility"] = "private"
    agent(world, "clerk", visibility="private")
    loaded(world, 1)
    with reader(world) as mirror:
        assert {it.stream for it in mirror.follow("*", timeout=0)} == {STREAM}
        assert {it.stream for it in mirror.follow("*", timeout=0, private=True)} == {STREAM, "diary"}
        assert {it.stream for it in mirror.follow("diary", timeout=0)} == {"diary"}
        assert mirror.stream_for(project_id="shop", agent_id="clerk") == STREAM


def test_a_record_that_has_expired_is_a_removal_even_with_no_worker(world, monkeypatch):
    world.source.create(valid_until_millis=in_millis(3600))
    world.once()
    with reader(world) as mirror:
        assert actions(mirror.follow(STREAM, timeout=0)) == [("put", None)]
        skip_ahead(monkeypatch, 7200)
        assert actions(mirror.follow(STREAM, timeout=0)) == [("removal", "expired")]


def test_verified_within_halts_a_stream_whose_worker_has_gone(world, monkeypatch):
    loaded(world, 1)
    with reader(world, verified_within=60) as mirror:
        following = mirror.follow(STREAM, timeout=20)
        assert next(following).action == "put"
        with monkeypatch.context() as later:
            skip_ahead(later, 120)
            assert actions([next(following)]) == [("halted", "not_verified")]
        assert next(following).action == "resumed"


@pytest.mark.postgres
def test_it_outlasts_a_restart_of_the_database_but_never_times_out_quietly_during_one(world, caplog):
    loaded(world, 1)
    with ThreadPoolExecutor(1) as threads, reader(world) as mirror:
        following = mirror.follow(STREAM)
        token = next(following).token
        with world.destination.cluster.down():
            waiting = threads.submit(next, following)
            eventually(lambda: "Trying again" in caplog.text)
            with pytest.raises(Retryable):
                next(mirror.follow(STREAM, after=token, timeout=0.1))
        new = world.source.create()
        world.once()
        assert waiting.result(20).record_id == new


def test_a_bad_token_or_name_is_refused(world):
    loaded(world, 2)
    with reader(world) as mirror:
        token = next(mirror.follow(STREAM)).token
        for bad in (token[:-4], token[:-1], "hunter2", "é", 6334000000123, token.encode(), "w1.kQE="):
            with pytest.raises(Misconfigured, match="not the token") as refused:
                next(mirror.follow(STREAM, after=bad))
            assert "hunter2" not in str(refused.value)
        assert len(list(mirror.follow(STREAM, after=f"{token}\n", timeout=0))) == 1
        with pytest.raises(NoStream, match="It holds: cache"):
            next(mirror.follow("cahce"))


@pytest.mark.both
def test_stream_for_finds_an_agent_by_its_ids(world):
    groups.grouped(world, scopes={"project_id": "shop"})
    agent(world, "clerk.eu@shop"), agent(world, "clerk.eu@shop", mission_id="sale")
    groups.discover(world)
    with reader(world) as mirror:
        before_loading = mirror.stream_for(project_id="shop", agent_id="clerk.eu@shop")
        world.once()
        plain, sale = (
            mirror.stream_for(project_id="shop", agent_id="clerk.eu@shop", mission_id=it) for it in (None, "sale")
        )
        assert plain == before_loading and [mirror.status(it).scope["mission_id"] for it in (plain, sale)] == [
            None,
            "sale",
        ]
        with pytest.raises(NoStream):
            mirror.stream_for(project_id="shop", agent_id="clerk")


def test_stream_for_does_not_choose_between_two_streams(world):
    world.add_stream("twin", "clerk")
    loaded(world, 1)
    with reader(world) as mirror, pytest.raises(Misconfigured, match="cache, twin"):
        mirror.stream_for(project_id="shop", agent_id="clerk")


@pytest.mark.both
@pytest.mark.timeout(300)
def test_an_asyncio_application_follows_25_agents_through_two_restores_and_a_restart(world):
    sources, copy = groups.grouped(world, 25), Copy()
    world.use_key(world.qilbee.issue_key(grants=[it.scope for it in sources.values()]))

    def write():
        for source in sources.values():
            source.write(12, "mixed", words=5)

    async def until(condition):
        await asyncio.to_thread(eventually, condition, 60)

    async def reconcile(*options):
        await until(lambda: copy.halted == sources.keys())
        await asyncio.to_thread(world.run, "reconcile", "support.*", "--apply", "--evidence", "INC-1", *options)

    @contextlib.asynccontextmanager
    async def application():
        async def follow():
            async for event in mirror.afollow("support.*", after=copy.token):
                copy.apply(event)

        async def settled():
            await worker.await_until_caught_up("support.*", timeout=60)
            await until(lambda: following.done() or (copy.equals(sources) and not copy.halted))
            assert not following.done() or following.result()

        async with embedded(world) as worker:
            with reader(world) as mirror:
                following = asyncio.create_task(follow())
                yield settled
            await following

    async def main():
        async with application() as settled:
            await settled()
            source_backup = world.qilbee.backup()
            write()
            await settled()
            world.restore(source_backup)
            write()
            await reconcile("--put-back", "--key-file", "writer.key")
            await settled()
            mirror_backup = world.destination.backup()
            write()
            await settled()
            await until(lambda: all(world.checkpoint(name, it) == it.tip for name, it in sources.items()))
        assert [action for name, action in copy.notices if name == member(7)] == ["halted", "resumed"]
        copy.notices.clear()
        world.destination.restore(mirror_backup)
        write()
        async with application() as settled:
            await reconcile()
            await settled()
        assert sorted(copy.notices) == sorted((name, it) for name in sources for it in ("halted", "reset", "resumed"))
        write()
        async with application() as settled:
            await settled()

    asyncio.run(main())
    assert len(copy.notices) == 75 and copy.equals(sources)
