"""`reconcile` and `resume`: from each halt to a proven mirror."""

import signal
import threading

import pytest

from tests.commands.support import (
    APPLY,
    CAUSES,
    displaced_by,
    exported,
    halted,
    loaded,
    lose_writes,
    on_a_terminal,
    retry_at_once,
    texts_in,
)
from tests.support import eventually
from tests.support.world import STREAM


def counts(found):
    return found["added"], found["changed"], found["removed"]


@pytest.fixture
def gate(world):
    """Holds a scan at its second page until it is set. `gate.fault.fired` says that one is there."""
    gate = threading.Event()
    gate.close = lambda: setattr(gate, "fault", world.faults.add("/query", skip=1, before=lambda: gate.wait(30)))
    yield gate
    gate.set()


@pytest.mark.both
def test_the_plan_counts_and_samples_each_kind_and_changes_nothing(world):
    before = halted(world)
    stored = world.rows("SELECT * FROM witness_streams"), world.source.checkpoint(STREAM)
    plan = world.run("reconcile", STREAM, "--json", "--show-text").json()
    assert counts(plan) == (13, 3, 5)
    assert [len(plan["samples"][kind]) for kind in ("added", "changed", "removed")] == [5, 3, 5]
    assert {sample["mirror"]["text"] for sample in plan["samples"]["changed"]} == {"a lost update"}
    assert (world.rows("SELECT * FROM witness_streams"), world.source.checkpoint(STREAM)) == stored
    assert world.mirror() == before
    assert counts(world.run(*APPLY, "--json").json()) == counts(plan)
    assert world.run("search", STREAM, "lost update", "--json").json() == []


@pytest.mark.both
@pytest.mark.parametrize("reason", CAUSES)
def test_every_halt_is_repaired_and_each_lost_row_is_kept(world, reason):
    before, receipts = halted(world, reason), len(world.source.recoveries(STREAM))
    done = world.run(*APPLY, "--json").json()
    assert (done["reason"], done["full"]) == (reason, reason in ("witness_missing", "checkpoint_ahead"))
    assert world.mirror() == world.source.visible()
    lost = displaced_by(before, world.mirror()) if reason == "history_incompatible" else {}
    assert texts_in(exported(world)) == lost
    assert world.source.recoveries(STREAM)[receipts:] == ([] if reason == "checkpoint_missing" else [done["receipt"]])
    world.source.write(5, "mixed")
    world.once()
    world.until_in_step()


def test_a_checkpoint_from_another_history_is_recovered(world):
    halted(world, keep_checkpoints=True)
    world.run(*APPLY)
    world.once()
    world.until_in_step()


def test_repeating_it_changes_nothing_and_other_evidence_repairs_again(world):
    halted(world)
    first, again = (world.run(*APPLY, "--json").json() for _ in range(2))
    assert again == first | {"already_done": True}
    assert len(world.source.recoveries(STREAM)) == 1
    assert world.run(*APPLY[:-1], "INC-2", "--json").json()["epoch"] == first["epoch"] + 1


def test_the_same_evidence_repairs_drift_that_came_later(world):
    halted(world)
    world.run(*APPLY)
    with world.source.unjournaled():
        world.source.create("no event names this")
    again = world.run(*APPLY, "--json").json()
    assert (again["already_done"], again["added"], world.mirror()) == (False, 1, world.source.visible())


@pytest.mark.parametrize(
    ("destination", "restored"), [("sqlite", True), ("sqlite", False), ("postgres", True)], indirect=["destination"]
)
def test_it_works_beside_a_daemon_and_a_busy_source(world, restored):
    (lose_writes if restored else loaded)(world, 1200)
    daemon = world.start()
    world.until_state(*(("halted", "history_incompatible") if restored else ("following",)))
    world.faults.add("", after=lambda: world.source.write(3, "mixed"), times=None)
    world.run(*APPLY)
    world.faults.clear()
    world.until_in_step()
    eventually(lambda: daemon.logs("verified"))
    assert world.state() == ("following", None)
    assert len(world.source.recoveries(STREAM)) == 1


def test_all_halted_repairs_what_one_restore_stopped_and_goes_on_past_a_failure(world):
    sources = {name: world.qilbee.partition(agent_id=name) for name in ("a-new", "b", "quiet")}
    for name in sources:
        world.add_stream(name, name)
    sources[STREAM] = world.source
    for name in ("b", "quiet", STREAM):
        sources[name].write(5, "creates")
    world.once(code=1)  # one of them has no journal yet
    backup = world.qilbee.backup()
    for name in ("a-new", "b", STREAM):
        sources[name].write(5, "creates")
    world.once()
    world.restore(backup)
    world.once(code=3)
    plans = world.run("reconcile", "--all-halted", "--json", code=1).json()["streams"]
    assert [(plan["stream"], plan.get("removed")) for plan in plans] == [("a-new", None), ("b", 5), (STREAM, 5)]
    assert "consumer activate a-new" in world.run("reconcile", "--all-halted", *APPLY[2:], code=1).err
    assert [world.state(name)[0] for name in sources] == ["halted", "stopped", "stopped", "stopped"]
    assert sources["quiet"].recoveries("quiet") == []
    assert len(world.mirror("a-new")) == 5
    assert all(world.mirror(name) == sources[name].visible() for name in ("b", STREAM))


@pytest.mark.both
def test_a_second_reconcile_at_once_is_refused_and_the_first_finishes(world, gate):
    halted(world, records=300)
    gate.close()
    first = world.start(*APPLY)
    eventually(lambda: gate.fault.fired)
    assert "Another command is at work" in world.run(*APPLY, code=1).err
    gate.set()
    assert first.wait().code == 0
    assert len(world.source.recoveries(STREAM)) == 1


def test_ctrl_c_leaves_it_halted_and_resume_refuses(world, gate):
    before = halted(world, records=300)
    gate.close()
    running = world.start(*APPLY)
    eventually(lambda: gate.fault.fired)
    running.signal(signal.SIGINT)
    assert (running.wait().code, running.err) == (
        1,
        "Error: Interrupted. Nothing is lost: run the same command again to finish.\n",
    )
    gate.set()
    assert "half repaired" in world.run("resume", STREAM, code=3).err
    assert world.run("diagnose", STREAM, "--json", code=3).json()["reason"] == "reconciling"
    world.run(*APPLY)
    assert texts_in(exported(world)) == displaced_by(before, world.source.visible())


def test_a_source_that_goes_away_in_mid_scan_loses_no_row(world):
    before = halted(world, records=300)
    world.faults.add("/query", skip=1, drop="before", times=None)
    assert "run the same command again" in world.run(*APPLY, code=1, before=retry_at_once).err
    assert world.state()[0] == "halted"
    assert texts_in(exported(world)) == displaced_by(before, world.mirror())
    world.faults.clear()
    world.run(*APPLY)
    assert world.mirror() == world.source.visible()


def test_a_second_restore_in_mid_scan_starts_it_over(world):
    halted(world, records=300)
    backup = world.qilbee.backup()
    world.source.write(50, "mixed")
    world.faults.add("/query", skip=1, before=lambda: world.qilbee.restore(backup))
    world.run(*APPLY)
    assert world.mirror() == world.source.visible()
    assert len(world.source.recoveries(STREAM)) == 1


def test_it_refuses_a_changed_binding_and_damaged_storage(world):
    before = halted(world)
    world.faults.add("/diagnose", code="storage_inconsistency", times=None)
    assert "storage_inconsistency" in world.run(*APPLY, code=3).err
    world.faults.clear()
    world.stream["scope"]["agent_id"] = "porter"
    assert "binding_changed" in world.run(*APPLY, code=4).err
    assert world.mirror() == before


@pytest.mark.parametrize("evidence", [None, "", " \t", "x" * 2049, "é" * 1025, "a\x1b[2Jb", "two\nlines"], ids=range(7))
def test_bad_evidence_is_refused_before_anything_is_asked(world, evidence):
    refusal = world.run(*APPLY[:-2], *([] if evidence is None else ["--evidence", evidence]), code=2).err
    assert "--evidence" in refusal
    assert "\x1b" not in refusal
    assert world.qilbee.count() == 0


def test_resume_clears_a_halt_only_when_its_cause_is_gone(world):
    loaded(world)
    whole = world.qilbee.backup()
    world.qilbee.state.progress.checkpoints.clear()
    world.once(code=3)
    assert "checkpoint_missing" in world.run("resume", STREAM, code=3).err
    world.restore(whole)
    assert world.run("resume", STREAM, "--json").json()["cleared"] == "checkpoint_missing"
    assert [event["kind"] for event in world.run("history", STREAM, "--json").json()["events"]] == ["halted", "resumed"]


def test_a_terminal_gets_a_progress_bar_and_no_record_s_escapes_and_a_pipe_gets_neither(world):
    loaded(world)
    world.source.create("\x1b]0;owned\x07\x9b[red]")
    code, shown = on_a_terminal(world, "reconcile", STREAM)
    assert code == 0
    assert f"Comparing {STREAM}" in shown
    assert r"\x1b]0;owned\x07\x9b[red]" in shown
    piped = world.run("reconcile", STREAM)
    assert piped.err == ""
    assert "\x1b" not in piped.out
