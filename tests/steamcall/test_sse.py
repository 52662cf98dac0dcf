"""The parser and the interpret of frames, with no server."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from consumer.errors import Retryable
from consumer.sandbox import SteamCall
from consumer.sources.steamcall.sse import CHARACTERS_MAX, COMMENT, Frame, Parser, interpret

BOM = b"\xef\xbb\xbf"
PIECES = [b"data", b"id", b"event", b":", b": ", b"\n", b"\n\n", b"\r", b"\r\n", b"data: x\n", b"\0", b"\xff", BOM]
PIECES += ["é東😀\u2028".encode(), b"\xe6\x9d", b"x" * 17_000]


def parse(*chunks):
    parser, frames = Parser(), []
    try:
        for chunk in chunks:
            for frame in parser.feed(chunk):
                frames.append(frame)
    except Retryable:
        frames.append("refused")
    return frames


@given(st.lists(st.sampled_from(PIECES), min_size=10, max_size=60), st.data())
def test_the_frames_are_the_same_however_the_bytes_are_split(pieces, data):
    whole = b"".join(pieces)
    cuts = sorted(data.draw(st.sets(st.integers(0, len(whole)), max_size=30)))
    assert parse(*(whole[a:b] for a, b in pairwise([0, *cuts, len(whole)]))) == parse(*pieces) == parse(whole)


@pytest.mark.parametrize(
    ("sent", "frames"),
    [
        (BOM + b"data: a\n\n" + BOM + b"data: b\n\n", [Frame("message", "a")]),
        (b"event: e\r\ndata:a\rdata:  b\r\ndata\n\r\n", [Frame("e", "a\n b\n")]),
        ("data: a\u2028\u2029\x85\v\f\x1cb\n\n".encode(), [Frame("message", "a\u2028\u2029\x85\v\f\x1cb")]),
        (b"data: \xff\n\n", [Frame("message", "\ufffd")]),
        (b"id: 1\ndata: a\n\n: beat\n\ndata: b\n\n", [Frame("message", "a", ("1",)), COMMENT, Frame("message", "b")]),
        (b"event: e\nid: 1\n\nData: x\nretry: 5\ndata: a:b\n\n", [Frame("message", "a:b")]),
        (b"id: a\0b\ndata: a\n\n", [Frame("message", "a")]),
        (b"data: a\n\ndata: b\nid: 2", [Frame("message", "a")]),
    ],
)
def test_framing_follows_the_standard_whole_and_byte_by_byte(sent, frames):
    assert parse(sent) == parse(*(bytes([byte]) for byte in sent)) == frames


@pytest.mark.parametrize("endless", [b"x" * 1000, b":" * 1000, b"data: x\n" * 100, b"id\n" * 300])
def test_an_endless_line_or_frame_is_refused_while_it_is_read(endless):
    assert parse(b"data: a\n\n", *[endless] * 60) == [Frame("message", "a"), "refused"]


def test_the_limit_counts_characters_and_not_heartbeats():
    data = "東" * (CHARACTERS_MAX - len("data:"))
    assert parse(b": beat\n" * 9000, f"data:{data}\n\n".encode())[-1] == Frame("message", data)
    assert parse(f"data:{data}x\n\n".encode()) == ["refused"]


STEAM = SteamCall()
EVENT = json.loads(STEAM.finish().json)


def event_frame(name=EVENT["type"], ids=("c",), **changes):
    return Frame(name, json.dumps(EVENT | changes), ids)


def test_an_event_may_have_extra_fields():
    assert interpret(event_frame(more={"a": "\0"}), STEAM.project_id).event.id == EVENT["id"]


@pytest.mark.parametrize(
    "frame",
    [
        event_frame(ids=()),
        event_frame(ids=("a", "b")),
        event_frame(ids=("",)),
        event_frame(ids=("c" * 513,)),
        event_frame(name="inventory.refresh.failed"),
        event_frame(name="message"),
        event_frame(version=2),
        event_frame(id="evt_1"),
        event_frame(project_id="prj_" + "0" * 32),
        event_frame(occurred_at="2027-13-02T10:00:05Z"),
        event_frame(links={"refresh": "/elsewhere"}),
        event_frame(data=EVENT["data"] | {"outcome": "incomplete"}),
        Frame(EVENT["type"], "{", ("c",)),
        Frame(EVENT["type"], '{"more":' + "[" * 30_000, ("c",)),
        Frame("checkpoint", '{"as_of":"2027-01-02T10:00:00Z"}'),
        Frame("stream.closing", '{"reason":"drain","retry_after_ms":0}', ("c",)),
        Frame("stream.closing", '{"reason":"drain","retry_after_ms":30001}'),
        Frame("stream.recovery_required", '{"reason":"boredom"}'),
    ],
    ids=range(18),
)
def test_a_frame_that_the_contract_does_not_allow_is_refused(frame):
    with pytest.raises(Retryable) as refused:
        interpret(frame, STEAM.project_id)
    assert refused.value.halt_as == "protocol_violation"
