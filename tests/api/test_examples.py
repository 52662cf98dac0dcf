"""The examples of the Python API run as the docs have them, and pass strict mypy as a user's code."""

import asyncio
import contextlib
import re
import runpy
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from tests.api.support import embedded
from tests.commands.support import reader
from tests.effects.support import EXAMPLES
from tests.groups import support as groups
from tests.groups.support import member

ROOT = Path(__file__).parents[2]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


FIRST, READ_BACK, HANDLER, _, COPY, CACHE = examples("docs/python.md")


@pytest.fixture
def sources(world):
    """Two agents, which a worker finds by itself."""
    found = groups.grouped(world, 2)
    world.use_key(world.qilbee.issue_key(grants=[it.scope for it in found.values()]))
    world.save()
    return found


def saved(world, example):
    (path := world.folder / "shop.py").write_text(example)
    return str(path)


def run(world, example):
    subprocess.run([sys.executable, saved(world, example)], cwd=world.folder, check=True, timeout=100)


def test_the_first_example_prints_each_change_until_ctrl_c(world, sources):
    assert examples("README.md") == [FIRST]
    command, pipes = [sys.executable, "-u", saved(world, FIRST)], {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=world.folder, text=True, **pipes) as application:
        try:
            shown = [application.stdout.readline().split()[:3] for _ in range(6)]
            new = sources[member(1)].create()
            assert application.stdout.readline().split()[:3] == [member(1), "put", new]
            application.send_signal(signal.SIGINT)
            assert application.communicate(timeout=30)[1].endswith("KeyboardInterrupt\n")
        finally:
            application.kill()
    assert {key for _, _, key in shown} == {key for it in sources.values() for key in it.visible()} - {new}
    assert world.state(member(0)) == ("stopped", None)


def test_an_agent_reads_back_its_write(world, sources):
    read_back = runpy.run_path(saved(world, READ_BACK))["read_back"]

    async def main():
        async with embedded(world) as worker:
            await worker.await_until_caught_up(timeout=20)
            with reader(world) as mirror:
                return await read_back(worker, mirror, "clerk-1", sources[member(1)].create("my own"))

    assert asyncio.run(main()).text == "my own"


def test_the_handler_runs_and_a_reconcile_can_be_made_in_either_documented_way(world, sources):
    run(world, HANDLER)
    assert world.rows("SELECT count(*) FROM seen") == [(6,)]
    first, second = (("reconcile", member(it), "--apply", "--evidence", "INC-1") for it in (0, 1))
    world.run("detach", member(0), "handler"), world.run(*first)
    world.config["groups"]["support"]["handler"] = "shop:remember"
    world.run(*second)
    run(world, HANDLER)
    assert [world.progress(name)["handler"] for name in sources] == ["shop:remember"] * 2


def test_the_copy_goes_on_from_its_stored_token(world, sources):
    world.once(), run(world, COPY)
    for source in sources.values():
        source.write(20, "mixed")
    world.once(), run(world, COPY)
    with contextlib.closing(sqlite3.connect(world.folder / "copy.db")) as db:
        for name, source in sources.items():
            assert dict(db.execute("SELECT record_id, json FROM copy WHERE stream = ?", [name])) == source.visible()


def test_the_cache_example_answers_or_says_why_not(world, sources, cache):
    example = runpy.run_path(saved(world, CACHE.replace("redis://127.0.0.1:6379/0", cache.url)))
    record_id = sources[member(0)].create("Tea is sold out")
    assert example["recall"]("clerk-0", record_id) == "Ask the source instead: not_loaded"
    world.once()
    assert [example["recall"]("clerk-0", it) for it in (record_id, "another")] == ["Tea is sold out", None]
    example["cache"].close()


@pytest.mark.slow
def test_they_pass_strict_mypy_and_a_mistake_does_not(tmp_path):
    mistake = "from consumer import Mirror\nfor event in Mirror('x').follow('*'): print(event.record.text)\n"
    texts = [*examples("docs/python.md"), *examples("docs/reading.md"), mistake]
    texts += [(EXAMPLES / name).read_text() for name in ("qdrant_sink.py", "tag_counts.py")]
    for number, text in enumerate(texts):
        (tmp_path / ("mistake.py" if text is mistake else f"example_{number}.py")).write_text(text)
    done = subprocess.run([sys.executable, "-m", "mypy", "--strict", "."], cwd=tmp_path, capture_output=True, text=True)
    assert [line.partition(":")[0] for line in done.stdout.splitlines()[:-1]] == ["mistake.py"], done.stdout
