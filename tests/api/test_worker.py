"""`Worker`: the worker inside an application's own process."""

import asyncio
import json
import logging
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from prometheus_client import CollectorRegistry

import consumer
from consumer import ConsumerError, Mirror, Misconfigured, NoStream, Retryable, Stale, TimedOut, Worker
from consumer.app import worker as worker_module
from consumer.engine.stream import Stream
from tests.api.support import embedded
from tests.commands.support import APPLY, reader, steamcall_stream
from tests.engine.support import Gate
from tests.groups.support import agent, grouped, member
from tests.support import eventually, free_port
from tests.support.world import STREAM

# It runs in a new interpreter, where nothing that a test has imported or started can hide a change.
HOST = """
import gc, json, logging, os, signal, socket, sqlite3, sys, threading
import prometheus_client
from consumer import Worker

def state():
    counter = prometheus_client.Counter("probe", "", registry=None)
    with sqlite3.connect(":memory:") as db:
        folder = db.execute("PRAGMA temp_store_directory").fetchall()
    db.close()
    return {
        "threads": [it.name for it in threading.enumerate()],
        "descriptors": sorted(os.listdir("/proc/self/fd")),
        "signals": [repr(signal.getsignal(it)) for it in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
        "logging": [(it.level, len(it.handlers)) for it in (logging.getLogger(), logging.getLogger("consumer"))],
        "hooks": repr((sys.excepthook, threading.excepthook)),
        "interpreter": (sys.getswitchinterval(), gc.get_threshold(), gc.get_freeze_count()),
        "path": list(sys.path),
        "metrics": [it.name for it in prometheus_client.REGISTRY.collect()],
        "created": [it.name for it in counter.collect()[0].samples],
        "sqlite": (folder, len(sqlite3.adapters), len(sqlite3.converters)),
    }

gc.disable()
states, worker = [state()], Worker(sys.argv[1])
for _ in range(2):
    with worker:
        worker.wait_until_caught_up(timeout=30)
        states.append(state() | {name: states[0][name] for name in ("threads", "descriptors")})
    states.append(state())
print(json.dumps(states))
"""


def count(batch, db):
    db.execute("CREATE TABLE IF NOT EXISTS counted (stream TEXT, record_id TEXT)")
    for put in batch.puts:
        db.execute("INSERT INTO counted VALUES (?, ?)", [batch.stream, put.record_id])


def fail(batch, db):
    raise ValueError(batch.puts[0].text)


@pytest.mark.both
def test_it_changes_nothing_in_its_host_and_leaves_nothing_behind(world, cache, tmp_path_factory):
    world.source.write(20)
    (world.folder / "beside.py").write_text("def apply(batch, db): pass")
    world.stream["handler"], world.config["ops"] = "beside:apply", {"listen": f"127.0.0.1:{world.port}"}
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", HOST, world.save()]
    done = subprocess.run(command, cwd=tmp_path_factory.mktemp("host"), capture_output=True, text=True, timeout=100)
    assert done.stderr == ""
    first, *later = json.loads(done.stdout)
    assert later == [first] * 4
    assert world.state() == ("stopped", None)


@pytest.mark.both
def test_an_agent_reads_its_own_write_without_waiting_for_a_poll(world):
    world.stream["poll_seconds"] = 3600
    with embedded(world) as worker, reader(world) as mirror:
        worker.wait_until_caught_up(timeout=20)  # The scope has no journal yet, so there is nothing to wait for.
        for number in range(20):
            record_id = world.source.create(f"write {number}")
            worker.wait_until_caught_up(STREAM, timeout=20)
            assert mirror.get(STREAM, record_id).text == f"write {number}"


def test_a_wait_ends_the_sleep_between_two_polls(world, monkeypatch):
    rest, resting = Stream.rest, threading.Event()
    monkeypatch.setattr(Stream, "rest", lambda stream, _: resting.set() or rest(stream, 3600))
    world.source.create()
    with embedded(world) as worker:
        eventually(resting.is_set)
        record_id = world.source.create()
        worker.wait_until_caught_up(timeout=20)
        assert record_id in world.mirror()


@pytest.mark.parametrize("follow", ["sse", "replay"])
def test_it_catches_up_with_steamcall(world, follow):
    with steamcall_stream(world) as steamcall:
        world.stream.update(follow=follow, poll_seconds=3600)
        with embedded(world) as worker:
            for _ in range(3):
                steamcall.write(10)
                worker.wait_until_caught_up(timeout=20)
                assert {
                    key for (key,) in world.rows("SELECT refresh_id FROM refreshes")
                } == steamcall.refreshes().keys()


@pytest.mark.both
def test_a_second_worker_in_the_process_stands_by_waits_rightly_and_takes_over(world):
    world.source.create()
    with embedded(world) as second_to_leave, reader(world) as mirror:
        second_to_leave.wait_until_caught_up(timeout=20)
        [owner] = world.rows("SELECT owner FROM witness_streams")
        with embedded(world) as standby:
            record_id = world.source.create()
            standby.wait_until_caught_up(timeout=20)
            assert mirror.get(STREAM, record_id) and world.rows("SELECT owner FROM witness_streams") == [owner]
            second_to_leave.__exit__(None)
            record_id = world.source.create()
            standby.wait_until_caught_up(timeout=20)
            assert mirror.get(STREAM, record_id)


def test_two_workers_keep_two_mirrors_from_two_threads(world, monkeypatch):
    world.source.write(30)
    monkeypatch.chdir(world.folder)
    monkeypatch.setenv("CONSUMER_DESTINATION__URL", "a dict is not overridden")

    def mirrored(name):
        config = {"destination": {"url": world.folder / f"{name}.db"}, "streams": {name: world.stream}}
        with Worker(config) as worker, Mirror(f"{name}.db") as mirror:
            both.wait(20)
            worker.wait_until_caught_up(timeout=20)
            return {record.record_id: record.json for record in mirror.records(name)}

    both = threading.Barrier(2)
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(mirrored, ["one", "other"])) == [world.source.visible()] * 2


def test_async_with_never_blocks_the_callers_loop(world):
    world.source.create()
    world.faults.add("/diagnose", before=(gate := Gate()))

    async def main():
        async with embedded(world) as worker:
            waiting = asyncio.create_task(worker.await_until_caught_up(timeout=20))
            await asyncio.to_thread(gate.until_reached)
            with pytest.raises(TimeoutError, match=f"{STREAM} is starting"):
                await worker.await_until_caught_up(timeout=0.05)
            assert not waiting.done()
            gate.open()
            await waiting

    asyncio.run(main())
    assert world.mirror() == world.source.visible()


def test_a_start_that_is_cancelled_leaves_no_worker_running(world):
    async def main():
        entering = asyncio.create_task(embedded(world).__aenter__())
        await asyncio.sleep(0)
        entering.cancel()
        await asyncio.wait([entering])

    asyncio.run(main())
    assert "consumer worker" not in [it.name for it in threading.enumerate()]


def test_a_wait_finds_a_new_agent(world):
    grouped(world)
    world.use_key(world.qilbee.issue_key(grants=[agent(world, "clerk-0").scope]))
    with embedded(world) as worker, reader(world) as mirror:
        worker.wait_until_caught_up("support.*", timeout=20)
        assert len(list(mirror.records(member(0)))) == 3
        with pytest.raises(NoStream, match=f"The worker runs: {member(0)}"):
            worker.wait_until_caught_up("support.shop.clerk-1")


@pytest.mark.both
def test_a_wait_is_refused_by_a_halt_and_served_right_after_the_reconcile(world):
    world.source.write(5, "creates")
    with embedded(world) as worker:
        backup = world.qilbee.backup()
        world.source.write(5, "creates")
        worker.wait_until_caught_up(timeout=20)
        world.restore(backup)
        world.source.create("at a position that the mirror has passed, in the history that was lost")
        with pytest.raises(Stale) as refused:
            worker.wait_until_caught_up(timeout=20)
        assert refused.value.reason == "history_incompatible"
        world.run(*APPLY)
        worker.wait_until_caught_up(timeout=20)
        assert world.mirror() == world.source.visible()


def test_a_wait_is_refused_by_a_block_but_not_by_one_that_an_earlier_run_stored(world):
    world.source.create()
    with embedded(world) as worker:
        worker.wait_until_caught_up(timeout=20)
        world.qilbee.revoke_key(world.qilbee.key)
        with pytest.raises(Stale, match="blocked") as refused:
            worker.wait_until_caught_up(timeout=20)
    assert refused.value.reason == "unauthorized"
    world.use_key(world.qilbee.issue_key())
    with embedded(world) as worker:
        worker.wait_until_caught_up(timeout=20)


def test_a_wait_does_not_wait_for_a_sink_and_leaving_ends_a_wait(world):
    world.config["sinks"] = {"down": {"url": f"redis://127.0.0.1:{free_port()}/0"}}
    world.source.create()
    with ThreadPoolExecutor(1) as threads:
        with embedded(world) as worker:
            worker.wait_until_caught_up(timeout=20)
            world.server.stop()
            with pytest.raises(TimedOut):
                worker.wait_until_caught_up(timeout=0.1)
            waiting = threads.submit(worker.wait_until_caught_up)
            eventually(waiting.running)
        with pytest.raises(Misconfigured, match="not running"):
            waiting.result(20)


def test_handlers_are_passed_by_glob_and_known_by_name(world):
    world.add_stream("other", "buyer")
    world.source.write(4, "creates"), agent(world, "buyer")
    with embedded(world, handlers={"cac*": count}) as worker:
        worker.wait_until_caught_up(timeout=20)
    assert world.rows("SELECT stream, count(*) FROM counted GROUP BY 1") == [(STREAM, 4)]
    world.stream["handler"] = "tests.api.test_worker:count"
    world.source.create()
    world.once()
    assert world.rows("SELECT count(*) FROM counted") == [(5,)]
    with embedded(world, handlers={STREAM: partial(fail)}) as worker, pytest.raises(Stale, match="handler_missing"):
        worker.wait_until_caught_up(timeout=20)


def test_a_scripts_handler_has_the_name_by_which_a_command_imports_it(world):
    (world.folder / "shop.py").write_text(
        "from consumer import Worker\n"
        "def apply(batch, db): pass\n"
        "if __name__ == '__main__':\n"
        "    with Worker('config.toml', handlers={'*': apply}) as worker: worker.wait_until_caught_up(timeout=30)\n"
    )
    world.source.create(), world.save()
    subprocess.run([sys.executable, "shop.py"], cwd=world.folder, check=True, timeout=100)
    assert world.progress()["handler"] == "shop:apply"


def test_a_worker_never_runs_the_handler_of_that_name_from_another_workers_folder(world):
    world.stream["handler"] = "same_name:apply"
    (other := world.folder / "other").mkdir()
    for file in (world.save(), world.folder / "api.key"):
        shutil.copy(file, other)
    for folder in (world.folder, other):
        (folder / "same_name.py").write_text("def apply(batch, db): pass")
    with embedded(world), pytest.raises(Misconfigured, match="Rename one"), Worker(other / "config.toml"):
        pass
    del sys.modules["same_name"]


def test_the_applications_log_names_the_stream_and_has_no_records_text(world, caplog):
    world.source.create("a private text")
    with caplog.at_level(logging.DEBUG, "consumer"), embedded(world, handlers={"*": fail}):
        eventually(lambda: "ValueError" in caplog.text)
    assert f"{STREAM}: The handler tests.api.test_worker:fail raised ValueError" in caplog.text
    assert "Traceback" in caplog.text and "private text" not in caplog.text


def test_metrics_join_the_applications_registry_and_only_ops_opens_a_port(world, monkeypatch):
    from consumer.net import listener

    world.source.write(3, "creates")
    registry, opened, listening = CollectorRegistry(), [], listener.listening
    monkeypatch.setattr(listener, "listening", lambda *where: opened.append(where) or listening(*where))
    with embedded(world, registry=registry) as worker:
        worker.wait_until_caught_up(timeout=20)
        assert registry.get_sample_value("consumer_records", {"stream": STREAM}) == 3 and not opened
        with pytest.raises(Misconfigured, match="registry of its own"), embedded(world, registry=registry):
            pass
    assert not list(registry.collect())
    world.config["ops"] = {"listen": f"127.0.0.1:{world.port}"}
    with embedded(world, registry=registry):
        assert "consumer_records" in world.get("/metrics")[1]
        with pytest.raises(Misconfigured, match="Cannot listen"), embedded(world):
            pass
    assert world.get("/metrics") is None


def test_systemd_hears_nothing_from_a_worker_that_is_not_the_process(world, monkeypatch):
    from consumer.app import daemon

    monkeypatch.setenv("NOTIFY_SOCKET", str(world.folder / "notify"))
    monkeypatch.setattr(daemon, "notify", lambda *_: pytest.fail("The worker spoke for its host."))
    world.config["ops"] = {"listen": f"127.0.0.1:{world.port}"}
    world.source.create()
    with embedded(world) as worker:
        worker.wait_until_caught_up(timeout=20)


def test_a_failure_in_the_background_is_raised_by_a_wait_and_on_leaving(world, caplog):
    world.source.create()
    with pytest.raises(Misconfigured, match="deleted or replaced"), embedded(world) as worker:
        worker.wait_until_caught_up(timeout=20)
        world.destination.lose()
        world.source.create()
        eventually(lambda: "The worker has stopped" in caplog.text)
        with pytest.raises(Misconfigured, match="deleted or replaced"):
            worker.wait_until_caught_up(timeout=20)


def test_leaving_does_not_wait_for_ever_for_a_handler_that_hangs(world, monkeypatch, caplog):
    monkeypatch.setattr(worker_module, "LEAVE_SECONDS", 0.1)
    world.source.create()
    gate = Gate()
    with embedded(world, handlers={"*": lambda batch, db: gate()}) as worker:
        gate.until_reached()
    assert "has not returned" in caplog.text
    with pytest.raises(Misconfigured, match="still running"), worker:
        pass
    gate.open()
    eventually(lambda: "consumer worker" not in [it.name for it in threading.enumerate()])


@pytest.mark.parametrize(
    ("change", "options", "error", "said"),
    [
        ({"streams": {}}, {}, Misconfigured, "no stream to run"),
        ({"streems": {}}, {}, Misconfigured, "Did you mean streams"),
        ({"destination": {"url": "no/such/folder.db"}}, {}, Misconfigured, "Cannot use"),
        ({"destination": {"url": "postgresql://u:hunter2@127.0.0.1:PORT/db"}}, {}, Retryable, "127.0.0.1"),
        ({}, {"handlers": {"cahce": count}}, NoStream, "The config has: cache"),
        ({}, {"handlers": {"*": "shop:apply"}}, Misconfigured, "not a function"),
        ({}, {"handlers": {"*": asyncio.sleep}}, Misconfigured, "is async"),
    ],
)
def test_a_mistake_is_raised_on_entering_and_leaves_no_thread(world, monkeypatch, change, options, error, said):
    monkeypatch.chdir(world.folder)
    config, threads = (
        world.config | json.loads(json.dumps(change).replace("PORT", str(free_port()))),
        set(threading.enumerate()),
    )
    with pytest.raises(error, match=said) as raised, Worker(config, **options):
        pass
    assert "hunter2" not in str(raised.value) and set(threading.enumerate()) <= threads
    assert not (world.folder / "mirror.db").exists()


def test_every_error_is_a_consumer_error_that_survives_pickling():
    exported = [getattr(consumer, name) for name in consumer.__all__ if name != "Retry"]
    for kind in [it for it in exported if isinstance(it, type) and issubclass(it, BaseException)]:
        error = Stale("Seen.", "not_loaded", 3) if kind is Stale else kind("Seen.", advice="run `consumer status`")
        copy = pickle.loads(pickle.dumps(error))
        assert isinstance(copy, ConsumerError) and type(copy) is kind
        assert (str(copy), copy.args, vars(copy)) == (str(error), error.args, vars(error))


def test_the_readers_load_neither_pydantic_nor_httpx(world, cache):
    record_id = world.source.create()
    world.once()
    probe = f"""
import sys
from consumer import Cache, Event, Mirror, NoMirror, Stale
with Mirror("mirror.db") as mirror, Cache({cache.url!r}) as cache:
    stream = mirror.stream_for(project_id="shop", agent_id="clerk")
    assert [cache.get(stream, {record_id!r}).json] == [it.record.json for it in mirror.follow("*", timeout=0)]
assert not {{"pydantic", "httpx", "prometheus_client", "sqlite_utils"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", probe], cwd=world.folder, check=True, timeout=100)
