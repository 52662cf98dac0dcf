"""A source lives in one folder, and the rest of the program finds it through the registry."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import consumer
from consumer import Mirror, Stale, registry
from tests.support import eventually

PACKAGE = Path(consumer.__file__).parent


def register():
    registry.PACKAGES["toy"] = "tests.sources.toy"


@pytest.mark.both
def test_a_third_source_follows_halts_and_reconciles_on_an_existing_mirror(world, monkeypatch):
    def log(*writes):
        (world.folder / "draft").write_text(json.dumps(writes))
        (world.folder / "draft").replace(world.folder / "toy.json")

    def texts():
        with Mirror(world.destination.url, schema=world.destination.settings.get("schema")) as mirror:
            return {key: record.text for key in "abc" if (record := mirror.get("toys", key))}

    monkeypatch.setitem(registry.PACKAGES, "toy", "tests.sources.toy")
    run = partial(world.run, before=register)
    world.source.write(5)
    world.once()
    reach = {"url": "http://localhost", "api_key_file": "api.key", "api_key_env": "UNUSED"}
    world.config["streams"]["toys"] = {"source": "toy", "log_file": "toy.json", **reach}
    log(["a", "ball"])
    run("doctor")
    daemon = world.start(before=register)
    world.until_state("following", stream="toys")
    log(["a", "ball"], ["b", "kite"], ["a", None])
    eventually(lambda: texts() == {"b": "kite"})

    log(["a", "ball"], ["c", "top"])
    world.until_state("halted", "history_incompatible", stream="toys")
    with pytest.raises(Stale):
        texts()
    assert "The log was rewritten." in run("diagnose", "toys", code=3).out
    run("reconcile", "toys", "--apply", "--evidence", "ticket:1")
    world.until_state("following", stream="toys")
    assert texts() == {"a": "ball", "c": "top"}
    assert world.rows("SELECT record_id, content FROM toys ORDER BY 1") == [("a", "ball"), ("c", "top")]
    assert "no drift in 2 records" in run("verify", "toys").out
    world.rows("UPDATE witness_records SET record = ? WHERE record_id = 'a'", ['["a", "doll"]'])
    assert "1 changed" in run("verify", "toys", code=1).out
    assert "has no journal" in run("audit", "toys", code=2).err
    assert daemon.stop().code == 0 and world.mirror() == world.source.visible()


def test_the_reader_and_the_descriptors_load_neither_pydantic_nor_httpx():
    program = """
import sys
from consumer import Mirror
from consumer import registry
assert all(registry.descriptor(name).view for name in registry.NAMES)
assert not {"pydantic", "httpx"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
