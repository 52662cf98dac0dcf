"""Whatever one record holds, it is stored as sent, or named."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from consumer.base import jsontext
from consumer.sandbox import Server
from consumer.sources.qilbeedb.wire import parse
from tests.effects.support import SECRET
from tests.engine.support import halts, loaded, reconcile
from tests.engine.test_gateway import Receiver
from tests.support.world import STREAM

ODD = {
    "1,000 deep": "[" * 1000 + "%s" + "]" * 1000,
    "30,000 deep": '[{"]":' * 15_000 + "%s" + "}]" * 15_000,
    "lone surrogates": r'["\ud800", {"\udc00\ud83d\ude00": "\\ud800"}, %s]',
    "NUL": r'["\u0000", %s]',
    "huge numbers": f"[1e999, -1e99999999999999999999, {'9' * 5000}, %s]",
}


def odd(kind, leaf=1):
    return Raw((ODD[kind] % leaf).encode())


def write_each(world):
    return [world.source.create("odd tea", data=odd(kind), metadata={"it": odd(kind)}) for kind in ODD]


@pytest.mark.both
@pytest.mark.slow
def test_odd_records_are_stored_as_sent_and_every_command_takes_them(world):
    ids = write_each(world)
    loaded(world)
    ids += write_each(world)
    world.once()
    assert world.mirror() == world.source.visible()
    assert len(world.run("search", STREAM, "odd", "--json").json()) == len(ids)
    before = world.mirror()
    with world.source.unjournaled():
        for key, kind in zip(ids, ODD, strict=False):
            world.source.update(key, "odd tea", data=odd(kind, leaf=2))
    assert world.run("verify", STREAM, "--json", code=1).json()["changed"] == len(ODD)
    assert reconcile(world).json()["changed"] == len(ODD)
    assert world.mirror() == world.source.visible()
    exported = world.run("history", STREAM, "--export", "-").out
    assert all(before[key] in exported for key in ids[: len(ODD)])


def test_a_webhook_gets_odd_records_as_sent(world):
    receiver = Receiver()
    (world.folder / "secret").write_text(SECRET)
    with Server(receiver) as server:
        world.config["webhooks"] = {"indexer": {"url": server.url, "secret_file": "secret"}}
        for _ in range(2):
            write_each(world)
            world.once()
    sent = b"".join(receiver.bodies).decode()
    assert all(text in sent for text in world.source.visible().values())


@pytest.mark.both
def test_a_lone_surrogate_in_the_text_is_replaced_only_in_the_columns_read_out_of_it(world):
    world.source.create(Raw(rb'"odd \ud800 tea\u0000"'), tags=[Raw(rb'"\udfff"')])
    world.once()
    assert world.mirror() == world.source.visible()
    [hit] = world.run("search", STREAM, "tea", "--json").json()
    assert hit["tags"] == ["\ufffd"] and "odd \ufffd tea" in hit["snippet"]


@pytest.mark.parametrize(
    ("first_run", "fields"),
    [
        (True, {"data": Raw(b"NaN")}),
        (False, {"data": Raw(b'"\xff"')}),
        (False, {"tags": [odd("1,000 deep")]}),
        (True, {"event_time_millis": 2**63}),
    ],
    ids=["not JSON", "not UTF-8", "misshapen", "out of range"],
)
def test_a_record_that_breaks_the_contract_is_named_and_deleting_it_clears_the_halt(world, first_run, fields):
    world.source.activate() if first_run else loaded(world)
    world.source.write(3, "creates")
    record = world.source.create(**fields)
    assert f"in record {record!r}" in world.once(code=3).logs("halted")[0]["message"]
    world.source.delete(record)
    world.run("resume", STREAM)
    world.once()
    assert world.mirror() == world.source.visible()


def test_a_record_too_large_to_read_is_named(world):
    loaded(world)
    record = world.source.create(data="x" * 2**24)
    assert record in halts(world, "protocol_violation")


@pytest.mark.parametrize("kind", ODD)
def test_odd_json_is_compared_by_value_and_parsed(world, kind):
    text = '{"a": "é", "b": %s}' % (ODD[kind] % 1)
    assert jsontext.equal(text, r'{"b":%s,"a":"\u00e9"}' % (ODD[kind] % " 1"))
    assert not any(jsontext.equal(text, text.replace(ODD[kind] % 1, ODD[kind] % it)) for it in (2, '"1"', "[1]"))
    value = jsontext.parse(text)["b"]
    while not isinstance(value, int):
        value = value["]"] if isinstance(value, dict) else value[-1]
    assert value == 1
    key = world.source.create(data=odd(kind, 2), metadata={"it": odd(kind)})
    assert parse(world.source.visible()[key]).metadata_json == '{"it":%s}' % (ODD[kind] % 1)


texts = st.text(st.sampled_from('a"\\[]{},: \ud800\udc00'), max_size=4)
values = st.recursive(
    st.none() | st.integers() | texts, lambda it: st.lists(it) | st.dictionaries(texts, it), max_leaves=8
)


@given(values)
def test_the_slow_path_agrees_with_the_standard_library(value):
    text = json.dumps(["\ud800", value])
    assert jsontext.parse(text) == json.loads(text)
    assert [bytes(raw).decode() for raw in jsontext.decode(text, list[Raw], 2)] == [r'"\ud800"', json.dumps(value)]
