"""A worker is put in every state and every kind of trouble, and everything that reports on it must agree.

A scene causes the trouble and yields. It is resumed to do whatever the advice asks of a person. Then the suggested
commands are run as printed, and the trouble must end.
"""

import contextlib
import json
import re
import shlex
import sqlite3
import subprocess
from html import unescape
from typing import NamedTuple

import psycopg
import pytest
import yaml

from consumer import Stale
from consumer.reasons import BLOCKS, HALTS, STATES
from tests.commands import test_runbook as runbook
from tests.commands.support import loaded, reader, retry_at_once
from tests.deploy.monitoring import SHIPPED
from tests.effects.support import Hook, use_handler
from tests.engine.support import Gate
from tests.groups.support import agent, grouped
from tests.ops.support import commands, scrape
from tests.sinks.support import Redis
from tests.support import eventually, free_port, tool
from tests.support.world import STREAM


class Case(NamedTuple):
    scene: object
    state: str
    reason: str | None = None
    readable: bool = True
    problem: str | None = None  # its condition, if that is not the state
    alert: str | None = None
    restart: bool = False  # the person changes the config or the handler
    hangs: bool = False  # the source does not answer, so `doctor` is not to ask it


def sound(world):
    loaded(world)
    yield


def held_at(route, records):
    def scene(world):
        loaded(world) if records else world.source.write(5, "creates")
        world.faults.add(route, before=(gate := Gate()), times=None)
        yield
        world.faults.clear()
        gate.open()
        yield

    return scene


def source_hangs(world):
    loaded(world)
    world.faults.add("/diagnose", before=(gate := Gate()), skip=3, times=None)
    yield
    world.faults.clear()
    gate.open()
    yield


def no_journal_and_no_record(world):
    yield


def handler_asks_to_retry(world):
    use_handler(world, "import consumer", "if os.path.exists('down'): raise consumer.Retry('tea', after=0.05)")
    loaded(world)
    (world.folder / "down").touch()
    world.source.write(5, "creates")
    yield
    (world.folder / "down").unlink()
    yield


def handler_fails(world):
    use_handler(world, "pass")
    loaded(world)
    use_handler(world, "raise ValueError('a bug')")
    world.source.write(5, "creates")
    world.once(code=3, before=retry_at_once)
    yield
    use_handler(world, "pass")
    yield


def handler_replaced(world):
    use_handler(world, "pass")
    loaded(world)
    (world.folder / "other.py").write_text("def apply(batch, db):\n    pass\n")
    world.stream["handler"] = "other:apply"
    yield


def slow_handler(world):
    use_handler(world, "time.sleep(os.path.exists('slow') * len(batch.changes) / 100)")
    world.stream["page_size"] = 10
    loaded(world)
    (world.folder / "slow").touch()
    world.source.write(6000, "creates", words=1)
    yield
    (world.folder / "slow").unlink()
    yield


def redis_down_with_nothing_waiting(world):
    with contextlib.closing(Redis(world.folder)) as redis:
        world.config["sinks"] = {"redis": {"url": redis.url}}
        loaded(world)
        redis.close()
        yield
        redis.start()
        yield


def webhook_fails(world):
    with contextlib.closing(Hook(world)) as hook:
        loaded(world)
        hook.fail(502)
        world.source.write(5, "creates")
        yield
        hook.recover()
        yield


def webhook_left_the_config(world):
    with contextlib.closing(Hook(world)):
        loaded(world)
    del world.config["webhooks"]
    world.source.write(5, "creates")
    yield


def drop_everywhere_fails(world):
    with contextlib.closing(Hook(world)) as hook:
        loaded(world)
        hook.fail(500)
        world.run("drop", STREAM, "--everywhere", "--yes", code=1)
        assert "--everywhere" in world.run("diagnose", STREAM, code=3).out
        assert "--everywhere" in world.run("drop", STREAM, code=1).err
        yield
        hook.recover()
        yield
        assert hook.cache.db.execute("SELECT count(*) FROM cache").fetchone() == (0,)


def group_source_down(world):
    stream, url = dict(world.stream), f"http://127.0.0.1:{free_port()}"
    grouped(world, 1, url=url)
    world.config["streams"][STREAM] = stream
    world.source.write(5, "creates")
    yield
    world.config["groups"]["support"]["url"] = world.server.url
    yield


def steamcall_cannot_replay(world):
    with contextlib.closing(scene := runbook.recovery_required(world)):  # its stand-in serves until it is closed
        yield next(scene)
        yield


def halted(reason, **more):
    return Case(**{"scene": runbook.SCENES[reason], "readable": False, **more}, state="halted", reason=reason)


def blocked(reason, **more):
    return Case(**{"scene": runbook.SCENES[reason], "readable": False, **more}, state="blocked", reason=reason)


CASES = {
    "following": Case(sound, "following"),
    "starting": Case(held_at("/identity", records=True), "starting", hangs=True),
    "loading": Case(held_at("/query", records=False), "loading", readable=False, hangs=True),
    "source fails": Case(runbook.SCENES["Not verified"], "retrying", alert="ConsumerNotVerified"),
    "source hangs": Case(source_hangs, "retrying", alert="ConsumerNotVerified", hangs=True),
    "no journal": Case(runbook.no_journal, "waiting", readable=False, alert="ConsumerNotVerified"),
    "no journal and no record": Case(no_journal_and_no_record, "waiting", alert="ConsumerNotVerified"),
    **{reason: halted(str(reason)) for reason in HALTS},
    **{reason: blocked(str(reason), restart=reason == "binding_changed") for reason in BLOCKS},
    "storage_inconsistency": halted(
        "storage_inconsistency", scene=runbook.fault("/diagnose", 3, code="storage_inconsistency")
    ),
    "recovery_required": halted("recovery_required", scene=steamcall_cannot_replay),
    "handler_failed": halted("handler_failed", scene=handler_fails, readable=True, restart=True),
    "handler_missing": blocked("handler_missing", readable=True),
    "handler replaced": blocked("handler_missing", scene=handler_replaced, readable=True),
    "handler asks to retry": Case(handler_asks_to_retry, "retrying", alert="ConsumerNotVerified"),
    "drop everywhere fails": halted("dropping", scene=drop_everywhere_fails),
    "behind": Case(slow_handler, "following", problem="behind", alert="ConsumerBacklogGrowing"),
    "lost writes": Case(runbook.lost_writes, "following", problem="missing lost writes", alert="ConsumerLostWrites"),
    **{
        scene.__name__: Case(scene, "following", problem=f"not delivering to {name}", alert="ConsumerOutboxStuck")
        for scene, name in [
            (redis_down_with_nothing_waiting, "redis"),
            (webhook_fails, "indexer"),
            (webhook_left_the_config, "indexer"),
        ]
    },
    "empty group": Case(
        runbook.empty_group, "following", problem="Group support follows nothing", alert="ConsumerGroupEmpty"
    ),
    "group's source down": Case(
        group_source_down,
        "following",
        problem="Group support cannot look for new members",
        alert="ConsumerDiscoveryStopped ConsumerGroupEmpty",
        restart=True,
    ),
}
# The first two take their stated 10 s to show. The other halts and blocks differ from the quick ones only by reason.
SLOW = {"source hangs", "behind", *HALTS, *BLOCKS} - {"history_incompatible", "handler_failed", "unauthorized"}


def stored_status(world):
    return world.start("status", "--json", pooled=True).wait()


def served_status(world):
    return json.loads((world.get("/status") or (0, "null"))[1])


def essence(status):
    """What must be the same in every form of the status."""
    [stream] = [it for it in status["streams"] if it["name"] == STREAM] or [{}]
    conditions = [it["condition"] for it in status["problems"]]
    return stream.get("state"), stream.get("reason"), stream.get("readable"), conditions[:1]


def alerts_after_twenty_minutes(world, samples):
    """Gives the shipped rules this scrape, as it would go on if nobody acted, and returns the alerts that fire."""
    state = next(it.labels["state"] for it in samples if it.name == "consumer_state" and it.value)
    series = []
    for name, labels, value, *_ in samples:
        values = f"{value:f}x20"
        if name == "consumer_last_verified_timestamp_seconds":  # promtool's clock starts at 0
            values = "0+60x20" if state in ("following", "starting") else "0x20"
        elif name in ("consumer_lag_seconds", "consumer_outbox_oldest_age_seconds", "consumer_pending_positions"):
            values = f"{value:f}+{60 if value else 0}x20"
        inside = ", ".join(f"{key}={json.dumps(it)}" for key, it in {"job": "witness-consumer", **labels}.items())
        series.append({"series": f"{name}{{{inside}}}", "values": values})
    series.append({"series": 'up{job="witness-consumer"}', "values": "1x20"})
    check = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "20m"}
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (path := world.folder / "alerts.yml").write_text(
        yaml.safe_dump({"rule_files": [str(SHIPPED / "rules.yml")], "tests": [test]})
    )
    done = subprocess.run([tool("promtool", "prometheus"), "test", "rules", path], capture_output=True, text=True)
    fired = sorted(re.findall(r'alertname="(\w+)"', done.stdout + done.stderr))  # it lists what it did not expect
    assert bool(fired) == bool(done.returncode), done.stdout + done.stderr
    return fired


def is_served(read):
    try:
        read()
    except (Stale, sqlite3.OperationalError, psycopg.errors.ObjectNotInPrerequisiteState) as refusal:
        assert STREAM in str(refusal)
        return False
    return True


def check_readers(world, state, reason, readable):
    query = "SELECT state, reason, readable FROM stream_status WHERE stream = ?"
    # A worker reports a block a moment before it has stored it.
    eventually(lambda: world.rows(query, [STREAM]) == [(state, reason, readable)], seconds=5)
    for view in ("refreshes" if world.stream["source"] == "steamcall" else "memories", "changes"):
        assert is_served(lambda view=view: world.destination.rows(f"SELECT count(*) FROM {view}")) == readable
    with reader(world) as mirror:
        found = mirror.status(STREAM)
        assert (found.state, found.reason, found.readable) == (state, reason, readable)
        assert is_served(lambda: mirror.get(STREAM, "any")) == readable
        assert is_served(lambda: list(mirror.changes(STREAM))) == readable


def check_agreement(world, case):
    condition = case.problem or (case.state if case.alert or case.reason else None)
    expected = case.state, case.reason, case.readable, [condition] if condition else []
    eventually(lambda: (status := served_status(world)) and essence(status) == expected, 40, every=0.1)
    stored = eventually(lambda: essence((done := stored_status(world)).json()) == expected and done, every=0.1)
    assert stored.code == {"halted": 3, "blocked": 4}.get(case.state, 0)
    suggested = [it["commands"] for it in stored.json()["problems"][:1]]
    assert suggested == [it["commands"] for it in served_status(world)["problems"][:1]]
    assert stored.json()["webhooks"] == served_status(world)["webhooks"]

    text, html = world.start("status", pooled=True).wait().out, world.get("/")[1]
    tone, headline = re.search(r'<h1 class="(\w+)">(.*?)</h1>', html).groups()
    assert (condition or case.state) in unescape(headline) and (condition or case.state) in text
    assert (tone == "following") == (case.state == "following" and not condition)
    assert ("reads refused" in html, "refused" in text.splitlines()[1]) == (not case.readable,) * 2
    for command in suggested[0] if suggested else ():
        assert command in commands(html) and f"`{command}`" in text

    samples = scrape(world)
    ours = [it for it in samples if it.labels.get("stream") == STREAM]
    assert [it.labels["state"] for it in ours if it.name == "consumer_state" and it.value] == [case.state]
    assert [it.value for it in ours if it.name == "consumer_readable"] == [case.readable]
    if case.state not in ("following", "loading"):
        assert not [it for it in ours if it.name in ("consumer_lag_seconds", "consumer_pending_positions")]
    alert = case.alert or {"halted": "ConsumerHalted", "blocked": "ConsumerBlocked"}.get(case.state, "")
    assert alerts_after_twenty_minutes(world, samples) == alert.split()

    checks = world.start("doctor", "--json", *["--offline"] * case.hangs, pooled=True).wait().json()["checks"]
    found = [it for it in checks if it["result"] in ("warning", "failed") and it["check"] not in ("disk", "sqlite")]
    assert bool(found) == bool(condition), checks
    check_readers(world, case.state, case.reason, case.readable)


def paste(world, line):
    """Runs a suggested command, and then the one with `--apply` that it suggests in turn."""
    words = [{"REF": "INC-1", "FILE": "writer.key"}.get(word, word) for word in shlex.split(line)[1:]]
    done = world.start(*words, pooled=True).wait()
    assert done.code != 2, done.err
    applying = [it for it in re.findall(r"`(consumer [^`]+)`", done.out + done.err) if " --apply" in it]
    if applying and "--apply" not in words:
        paste(world, applying[0])


def follow_the_advice(world):
    """Runs each suggested command once, until no problem is left. The rows that a reconcile keeps are one more."""
    pasted = set()

    def step():
        status = stored_status(world).json()
        for problem in status["problems"][:1]:
            fresh = [line for line in problem["commands"] if line not in pasted and problem["condition"] != "stopped"]
            for line in fresh[:1]:
                pasted.add(line)
                paste(world, line)
        return essence(status) == ("following", None, True, []) or world.state() is None

    eventually(step, 40, every=0.1)


def test_the_table_has_every_state_and_reason():
    covered = {it.state for it in CASES.values()} | {"stopped", "standby"}  # these two have tests of their own below
    assert covered == set(STATES) and {it.reason for it in CASES.values()} >= {*HALTS, *BLOCKS}


def run_case(world, case):
    (world.folder / "writer.key").write_text(world.qilbee.writer_key)
    next(scene := case.scene(world))
    with contextlib.closing(scene):
        worker = world.start()
        check_agreement(world, case)
        next(scene, None)
        if case.restart:
            worker.stop()
            world.start()
        follow_the_advice(world)
        if case.reason == "dropping":
            assert world.state() is None
            eventually(lambda: "consumer_halted" not in {it.name for it in scrape(world)})
            next(scene, None)
            return
        expected = "following", None, True, []
        eventually(lambda: (status := served_status(world)) and essence(status) == expected, 40, every=0.1)
        check_readers(world, "following", None, True)


@pytest.mark.parametrize("name", [pytest.param(it, marks=[pytest.mark.slow] * (it in SLOW)) for it in CASES], ids=str)
def test_everything_agrees_and_the_suggested_commands_end_the_trouble(world, name):
    run_case(world, CASES[name])


@pytest.mark.postgres
@pytest.mark.parametrize(
    "name", ["history_incompatible", "unauthorized", "handler_failed", "no journal", "lost writes"]
)
def test_it_is_the_same_on_postgresql(world, name):
    run_case(world, CASES[name])


def test_a_stopped_stream_is_served(world):
    loaded(world)
    assert essence(stored_status(world).json()) == ("stopped", None, True, ["stopped"])
    check_readers(world, "stopped", None, True)


def test_a_standby_is_not_green_and_says_what_the_writer_s_readers_get(world):
    loaded(world)
    world.start(env={"CONSUMER_OPS__LISTEN": f"127.0.0.1:{free_port()}"})
    world.until_state("following")
    world.start()
    eventually(lambda: (status := served_status(world)) and essence(status) == ("standby", None, True, []))
    assert '<h1 class="standby">' in world.get("/")[1]


@pytest.mark.both
def test_a_block_outlasts_its_worker_and_a_restart_until_a_diagnose_succeeds(world):
    next(scene := runbook.restored_keys(world))
    world.rows("UPDATE witness_streams SET heartbeat_millis = heartbeat_millis - 3600000")
    world.run("status", code=4)
    check_readers(world, "blocked", "unauthorized", False)
    next(scene)
    world.faults.add("", status=502, times=None)
    worker = world.start()
    eventually(lambda: worker.logs("retrying"))
    assert essence(served_status(world)) == ("blocked", "unauthorized", False, ["blocked"])
    check_readers(world, "blocked", "unauthorized", False)
    world.faults.clear()
    world.until_state("following")
    check_readers(world, "following", None, True)


@pytest.mark.parametrize("scene", [handler_fails, handler_replaced])
def test_a_stream_that_its_handler_has_stopped_goes_on_diagnosing(world, scene):
    world.source.activate()
    backup = world.qilbee.backup()
    next(scene(world))
    world.start()
    stopped = eventually(lambda: (state := world.state())[1] and state)
    world.use_key("qdb1_unknown")
    world.until_state("blocked", "unauthorized")
    check_readers(world, "blocked", "unauthorized", False)
    world.use_key(world.qilbee.key)
    world.until_state(*stopped)
    check_readers(world, *stopped, True)
    world.restore(backup)
    world.until_state("halted", "history_incompatible")
    check_readers(world, "halted", "history_incompatible", False)


def test_a_reconcile_of_a_stream_that_its_handler_has_stopped_refuses_readers_until_it_ends(world):
    next(handler_fails(world))
    world.run("reconcile", STREAM, "--apply", "--evidence", "INC-1", code=1, before=retry_at_once)
    check_readers(world, "halted", "handler_failed", False)


@pytest.mark.both
def test_a_new_member_never_breaks_a_read_of_the_fleet(world):
    grouped(world, 1)
    world.run("discover", "--key-file", "admin.key")
    world.once()
    agent(world, "clerk-new")
    world.run("discover", "--key-file", "admin.key")
    for blocked in (False, True):
        if blocked:
            world.use_key("qdb1_unknown")
            world.run("run", "--once", "--streams", "*-new", code=4)
        assert world.rows("SELECT readable FROM stream_status ORDER BY stream") == [(True,), (False,)]
        assert (
            world.destination.rows("SELECT count(*) FROM memories")
            == world.rows("SELECT count(*) FROM changes")
            == [(3,)]
        )
        with reader(world) as mirror:
            assert len(mirror.search("support.*", since=0)) == 3
            with pytest.raises(Stale):
                mirror.get("support.shop.clerk-new", "any")


def test_a_failed_discover_shows_until_one_succeeds_and_so_does_a_timer_that_has_stopped(world):
    def conditions():
        return [it["condition"] for it in stored_status(world).json()["problems"] if it["kind"] == "group"]

    grouped(world, 1)
    world.run("discover", "--key-file", "admin.key")
    world.run("discover", "--key-file", "writer.key", code=2)
    world.once()
    assert conditions() == ["Group support cannot look for new members"]
    world.run("discover", "--key-file", "admin.key")
    assert conditions() == []
    world.rows("UPDATE witness_groups SET looked_millis = looked_millis - 26 * 3600000")
    assert conditions() == ["Group support no longer looks for new members"]
