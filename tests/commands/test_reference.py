"""docs/commands.md and each --help say what the code does."""

import json
import re
import shlex

import click
import pytest

from consumer import text as hints
from consumer.cli import COMMANDS
from tests.commands.support import APPLY, blocks, exported, halted, sections, webhook
from tests.groups.support import DISCOVER, grouped
from tests.manual import DOCS, command_named, regenerated
from tests.support.world import STREAM

REFERENCE = sections("commands.md")


def test_each_command_has_a_generated_section_that_is_current():
    page = (DOCS / "commands.md").read_text()
    assert list(REFERENCE) == re.findall("<!--command:(.+)-->", page) == list(COMMANDS)
    assert regenerated(page) == page, "run `make docs`"


@pytest.mark.parametrize("name", COMMANDS)
def test_each_help_has_an_example_that_parses(name, monkeypatch):
    monkeypatch.setattr(hints, "_config", None)  # parsing --config sets it for the whole process
    command = command_named(name)
    example = re.search(
        rf"Example: consumer {name}\b(.*)", command.get_help(click.Context(command, max_content_width=200))
    )
    assert example
    command.make_context(name, shlex.split(example[1]))


def assert_alike(documented, real, where):
    """An empty object or list, or a null, stands for any."""
    if isinstance(documented, dict) and documented:
        assert documented.keys() == real.keys(), where
        for key in documented:
            assert_alike(documented[key], real[key], f"{where}.{key}")
    elif isinstance(documented, list) and documented:
        assert_alike(documented[0], real[0], where)
    elif None not in (documented, real):
        assert type(real) is type(documented) or {type(real), type(documented)} == {int, float}, where


def test_each_json_shape_is_the_one_that_its_command_prints(world):
    unchecked = {name: [json.loads(block) for block in blocks(text, "json")] for name, text in REFERENCE.items()}

    def check(name, *arguments, code=0):
        assert_alike(unchecked[name].pop(0), world.run(name, *arguments, "--json", code=code).json(), name)

    halted(world)
    (world.folder / "writer.key").write_text(world.qilbee.writer_key)
    check("status", code=3)
    check("diagnose", STREAM, code=3)
    check("reconcile", STREAM)
    with webhook(world) as receiver:
        check(*APPLY)
        world.run("backfill", STREAM, "--to", "indexer")
        check("outbox")
        receiver.status = 204
        check("backfill", STREAM, "--to", "indexer")
    check("put-back", STREAM)
    for name in ("resume", "verify", "audit", "history"):
        check(name, STREAM)
    assert_alike(unchecked["history"].pop(0), next(row for row in exported(world) if row["record"]), "export")
    check("history", STREAM, "--evidence", "INC-1")
    world.source.create("Tea", tags=["stock"])
    del world.config["webhooks"]
    check("detach", STREAM, "indexer")
    world.config["sinks"] = {"index": {"sink": "tests.sinks.support:FileSink"}}
    world.once()
    check("verify", STREAM, "--sink", "index")
    line = world.run("tail", STREAM, "--from", 0, "--once", "--json").out.splitlines()[0]
    assert_alike(unchecked["tail"].pop(), json.loads(line), "tail")
    check("search", STREAM, "tea", "--tag", "stock")
    check("init", world.server.url, "--config", "new", "--key-file", "api.key", "--project", "a", "--agent", "b")
    check("doctor")
    check("activate", STREAM, "--key-file", "writer.key")
    check("drop", STREAM, "--yes")
    grouped(world, 1)
    check(*DISCOVER)
    check("move", "--to", "moved.db")
    assert not any(unchecked.values())


def test_a_command_names_the_known_streams_and_never_creates_a_database(world):
    for name, *more in (["diagnose"], ["reconcile"], ["resume"], ["verify"], ["history"], ["drop"], ["search", "x"]):
        assert "consumer run" in world.run(name, STREAM, *more, code=1).err
        assert STREAM in world.run(name, "cahce", *more, code=2).err
    assert not list(world.folder.glob("mirror.db*"))
