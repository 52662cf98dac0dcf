"""The Qdrant example in the docs, on the client's local mode."""

import contextlib
import runpy
import shutil

import pytest

from consumer import Put, SinkBatch, SinkStatus, Stale
from consumer.testing import check_sink, memory
from tests.commands.support import APPLY
from tests.effects.support import EXAMPLES
from tests.engine.support import in_millis

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Payload indexes have no effect")]

INDEX = """
from pathlib import Path

from qdrant_client import QdrantClient
from qdrant_sink import QdrantSink

def embed(texts):
    with Path(__file__).with_name("embedded").open("a") as noted:
        noted.writelines(f"{text}\\n" for text in texts)
    return [[1 + text.count("tea"), 1 + text.count("rice")] for text in texts]

def Sink(path):
    return QdrantSink(QdrantClient(path=path), "memories", embed, size=2)
"""


@pytest.fixture
def open_sink(world, monkeypatch):
    """Adds the sink to the world's config, and returns a function that opens its store between two runs."""
    shutil.copy(EXAMPLES / "qdrant_sink.py", world.folder)
    (world.folder / "index.py").write_text(INDEX)
    monkeypatch.syspath_prepend(world.folder)
    world.config["sinks"] = {"index": {"sink": "index:Sink", "options": {"path": "qdrant"}}}
    make = runpy.run_path(str(world.folder / "index.py"))["Sink"]
    return lambda path=str(world.folder / "qdrant"): contextlib.closing(make(path))


def found(open_sink, text):
    with open_sink() as sink:
        return [put.record_id for put in sink.search("cache", text)]


def test_it_passes_the_check_and_filters_only_on_fields_that_it_has_indexed(open_sink, monkeypatch):
    from qdrant_client import QdrantClient, models

    indexed, filtered, condition = set(), set(), models.FieldCondition
    monkeypatch.setattr(QdrantClient, "create_payload_index", lambda _, __, field, ___: indexed.add(field))
    monkeypatch.setattr(models, "FieldCondition", lambda key, **rest: filtered.add(key) or condition(key=key, **rest))
    with open_sink(":memory:") as sink:
        check_sink(sink)
        expiries = {"lasting": None, "later": in_millis(3600), "expired": in_millis(-1)}
        sink.write(SinkBatch("s", 0, 1, 1, [Put(key, memory(key, "tea").json, at) for key, at in expiries.items()]))
        sink.report(SinkStatus("s", 1, "following", verified_at_millis=in_millis(0), readable=True))
        assert {put.record_id for put in sink.search("s", "tea")} == {"lasting", "later"}
        sink.report(SinkStatus("s", 1, "stopped", verified_at_millis=in_millis(-120), readable=True))
        with pytest.raises(Stale, match="not been verified"):
            sink.search("s", "tea")
    assert filtered == indexed == {"stream", "epoch", "expires_at_millis"}


def test_a_lost_record_is_never_a_hit(world, open_sink):
    with pytest.raises(Stale):
        found(open_sink, "tea")
    kept = world.source.create("rice")
    backup = world.qilbee.backup()
    lost = world.source.create("tea tea tea")
    world.once()
    assert found(open_sink, "tea tea") == [lost, kept]
    world.restore(backup)
    world.once(code=3)
    with pytest.raises(Stale) as refused:
        found(open_sink, "tea tea")
    assert refused.value.reason == "history_incompatible"
    world.run(*APPLY)
    world.once()
    assert found(open_sink, "tea tea") == [kept]


def test_a_refill_embeds_only_the_texts_that_differ(world, open_sink):
    ids = [world.source.create(f"rice {number}") for number in range(20)]
    world.once()
    shutil.copytree(world.folder / "qdrant", world.folder / "snapshot")
    world.source.delete(ids[0])
    world.source.update(ids[1], "tea")
    world.source.update(ids[2], "rice 2", tags=["only its tags have changed"])
    world.once()
    shutil.copytree(world.folder / "snapshot", world.folder / "qdrant", dirs_exist_ok=True)
    world.run("verify", "cache", "--sink", "index", code=1)
    (world.folder / "embedded").unlink()
    assert "Traceback" not in world.once().err
    assert (world.folder / "embedded").read_text() == "tea\n"
    assert found(open_sink, "tea")[0] == ids[1]
    with open_sink() as sink:
        assert {put.record_id: put.json for put in sink.contents("cache")} == world.source.visible()
