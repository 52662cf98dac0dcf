"""The commands that we print, run exactly as printed."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from consumer import text as hints
from consumer.ops import page
from tests.commands.support import halted
from tests.ops.support import commands, following, lose_history, statuses
from tests.support import eventually
from tests.support.processes import INSTALLED


def hints_in(text):
    return re.findall(r"`([^`]*)`", text)


@pytest.fixture
def paste(tmp_path_factory):
    """Runs a line in a shell, in another directory, beside another config."""
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    (elsewhere / "config.toml").write_text('[destination]\nurl = "other.db"\n')
    env = {"PATH": f"{Path(INSTALLED).parent}{os.pathsep}{os.defpath}"}

    def run(line, code=0):
        done = subprocess.run(line, shell=True, cwd=elsewhere, env=env, capture_output=True, text=True, timeout=60)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture
def config(monkeypatch):
    monkeypatch.setattr(hints, "_config", Path("/etc/c.toml"))


def test_the_page_s_commands_and_the_hints_repair_a_halt_from_another_directory(world, paste):
    odd = world.folder / "it's `a` $config.toml"
    odd.symlink_to("config.toml")
    daemon = following(world, env={"CONSUMER_CONFIG": odd.name})
    lose_history(world)
    diagnose, preview = eventually(lambda: commands(world.get("/")[1]))
    for shown in (statuses(world)[0]["message"], daemon.logs("halted")[0]["message"]):
        assert hints_in(shown) == [diagnose, preview]
    assert hints_in(paste(diagnose, code=3)) == [preview]
    [repair] = hints_in(paste(preview))
    assert "placeholder" in paste(repair, code=2)
    verify, export, put_back = hints_in(paste(repair.replace("REF", "INC-1")))
    assert "no drift" in paste(verify)
    assert "Exported 10 kept rows" in paste(export)
    assert "10 creates" in paste(put_back)


def test_several_halts_are_offered_the_bulk_repair(world, paste):
    world.add_stream("second", "clerk")
    halted(world)
    preview, *_, procedure = hints_in(world.run("status", code=3).out)
    assert paste(procedure).startswith("## history_incompatible\n")
    repair = hints_in(paste(preview))[-1]
    assert "Reconciled " in paste(repair.replace("REF", "INC-1"))
    assert world.rows("SELECT count(*) FROM witness_history WHERE kind = 'reconciled'") == [(2,)]


def test_errors_json_and_the_doctor_s_table_name_the_config_and_the_mirror_does_not(world):
    halted(world)
    where = f" --config {world.folder / 'config.toml'}`"
    assert where in world.run("resume", "cache", code=3).err
    assert where in world.run("diagnose", "cache", "--json", code=3).json()["next"]
    assert where in world.run("doctor", code=1).out
    assert "--config" not in world.progress()["halt"]["message"]


def test_a_record_s_text_is_shown_as_it_is(world):
    world.source.create("Run `consumer drop cache` now")
    world.once()
    for options in ([], ["--json"]):
        assert "`consumer drop cache`" in world.run("search", "cache", "drop", *options).out


@pytest.mark.parametrize("words", ["`consumer drop a`", "it's `consumer drop a`", "'\" `consumer drop a` \\"])
@pytest.mark.parametrize("quote", [repr, lambda words: repr(words.encode()), lambda words: repr(words)[:-1]])
def test_a_server_s_quoted_words_stay_as_they_are(config, words, quote):
    said = f"The server's receipt cites {quote(words)}. Next: run `consumer resume a"
    assert hints.completed(said + "`.") == said + " --config /etc/c.toml`."


def test_a_hint_is_completed_once_and_only_if_it_takes_a_config(config):
    said = "`consumer sandbox backup`, `consumer init --help`, `consumer status --config /etc/c.toml`"
    assert hints.completed(said) == said


def test_under_systemd_a_hint_goes_through_the_admin_script(config, monkeypatch):
    monkeypatch.setenv(hints.ADMIN_VARIABLE, "1")
    monkeypatch.setenv("CONSUMER_CONFIG", "/etc/c.toml")
    assert hints.completed("`consumer status`") == "`sudo consumer-admin status`"
    hints.use_config(Path("/etc/other.toml"))
    assert hints.completed("`consumer status`") == "`sudo consumer-admin status --config /etc/other.toml`"


def test_every_link_of_the_page_and_of_its_runbook_leads_somewhere(world):
    following(world)
    lose_history(world)
    query, link = eventually(lambda: re.findall(r'href="runbook(\?[^#]+)(#\w+)"', world.get("/")[1]))[0]
    served = world.get(f"/runbook{query}")[1]
    anchors = {f"#{name}" for name in re.findall(r' id="([^"]+)"', served)}
    assert {link, *re.findall(r'href="([^"]*)"', served)} - anchors == {"./"}
    assert f"consumer reconcile cache --config {world.folder / 'config.toml'}" in commands(served)


def test_the_runbook_s_commands_name_the_stream_that_linked_to_it_or_a_placeholder_that_is_refused(world, paste):
    world.add_stream("search-cache", "porter")
    following(world)
    for path in ("/runbook", "/runbook?stream=unknown", "/runbook?stream=%3Cb%3E%60x"):
        offered = [it for it in commands(world.get(path)[1]) if re.match("consumer (reconcile|drop|detach) [^-]", it)]
        assert {it.split()[2] for it in offered} == {"STREAM"}
    for line in offered:
        paste(line.replace("REF", "INC-1"), code=2)
    assert "consumer drop cache" in world.run("runbook", "dropping", "--stream", "cache").out


def test_the_runbook_command_needs_no_config_and_lists_its_sections(world):
    assert world.run("runbook", env={"CONSUMER_CONFIG": "none"}).out.strip() == page.text().strip()
    assert world.run("runbook", "Worker down").out.startswith("## Worker down")
    assert "outbox-stuck" in world.run("runbook", "oops", code=2).err
