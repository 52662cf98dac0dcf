import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlencode

import pytest

from consumer.sandbox import Server, SteamCall
from consumer.sandbox.steamcall.history import Event

from .support import Clock, error

SINCE = "2027-01-01T00:00:00+00:00"


@pytest.fixture
def steam():
    return SteamCall(Clock(1_798_884_006.0))


def get(steam, path, headers=None, **query):
    target = f"/v2/projects/{steam.project_id}{path}?{urlencode(query)}"
    return steam.handle("GET", target, {"x-api-key": steam.key} | (headers or {}), b"")


def connect(steam, cursor=None):
    resume = {"last-event-id": cursor} if cursor else {}
    return get(steam, "/events/stream", {"accept": "text/event-stream"} | resume)


def drain(stream):
    return b"".join(iter(lambda: stream.pull() or b"", b""))


def frames(stream):
    blocks = drain(stream).decode().split("\n\n")[:-1]
    return [dict(line.split(": ", 1) for line in block.split("\n")) for block in blocks]


def test_the_vendors_webhook_vector(steam):
    data = {
        "refresh_id": "cccccccc-cccc-4ccc-8ccc-cccccccccccc",
        "state": "completed",
        "outcome": "complete_changed",
    }
    event = Event.of("evt_" + "a" * 32, "inventory.refresh.completed", "prj_" + "b" * 32, 1798884005000, data)
    steam.signing_keys = {"whk_" + "e" * 32: "BwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwc"}
    expected = f"v1:whk_{'e' * 32}:ewUvxf5010mwQUwXYlj6p1lrho4Vyzvt8pXzIIxKGEo"
    assert steam.webhook(event)[0]["webhook-signature"] == expected
    steam.rotate_signing_key()
    assert steam.webhook(event)[0]["webhook-signature"].split()[1:] == [expected]
    assert json.loads(steam.webhook()[1])["type"] == "webhook.test"


def test_replay_and_the_stream_share_one_order(steam):
    steam.write(2)
    start = get(steam, "/events/checkpoint").json()["cursor"]
    events = steam.write(3)
    first = get(steam, "/events", after=start, limit=2).json()
    second = get(steam, "/events", after=first["next_cursor"]).json()
    items = first["items"] + second["items"]
    assert (first["has_more"], second["has_more"]) == (True, False)
    assert [item["event"]["id"] for item in items] == [event.id for event in events]
    opening, *rest = frames(connect(steam, start).stream)
    assert (opening["event"], opening["id"]) == ("checkpoint", start)
    assert [{"cursor": frame["id"], "event": json.loads(frame["data"])} for frame in rest] == items
    assert [frame["id"] for frame in frames(connect(steam).stream)] == [second["next_cursor"]]


def test_a_seed_replays_exactly():
    first, same, other = (SteamCall(Clock(), seed).write(20) for seed in (1, 1, 2))
    assert first == same != other


def test_a_listing_fixes_its_members_but_not_their_states(steam):
    lost, unfinished = steam.finish().refresh_id, steam.begin()
    steam.lose_history(lost)
    first = get(steam, "/refreshes", updated_since=SINCE, limit=1).json()
    assert (first["complete"], first["notice"], first["items"][0]["state"]) == (
        False,
        "history_unavailable",
        None,
    )
    assert get(steam, f"/refreshes/{unfinished}").json()["state"] == "queued"
    steam.clock.now += 5
    steam.finish(unfinished, "incomplete")
    steam.write(1)
    second = get(steam, "/refreshes", updated_since=SINCE, cursor=first["next_cursor"]).json()
    assert [item["state"] for item in second["items"]] == ["failed"]
    assert (second["as_of"], second["next_cursor"], second["complete"]) == (first["as_of"], None, True)


def test_a_cursor_serves_one_purpose_and_one_filter(steam):
    steam.write(2)
    page_cursor = get(steam, "/refreshes", updated_since=SINCE, limit=1).json()["next_cursor"]
    refused = [
        get(steam, "/events", after=page_cursor),
        get(steam, "/events", after=steam.cursor(1).replace(".1.", ".0.")),
        get(steam, "/events", after=SteamCall(seed=1).cursor()),
        get(steam, "/refreshes", updated_since=SINCE, cursor=steam.cursor()),
        get(steam, "/refreshes", updated_since="2027-01-01T00:00:01Z", cursor=page_cursor),
    ]
    assert {error(reply) for reply in refused} == {(400, "invalid_cursor")}
    for since in ("2027-01-01T00:00:00", "2026-12-01T00:00:00Z", "soon"):
        assert error(get(steam, "/refreshes", updated_since=since)) == (400, "invalid_request")


@pytest.mark.parametrize("reason", ["retention", "restore", "replay_limit"])
def test_a_dead_cursor_ends_the_stream_and_gets_410(steam, reason):
    cursor = steam.cursor()
    stream = connect(steam, cursor).stream
    steam.write(2)
    {
        "retention": lambda: setattr(steam.clock, "now", steam.clock.now + 8 * 86_400),
        "restore": lambda: steam.restore(steam.backup()),
        "replay_limit": lambda: setattr(steam.limits, "replay_events", 1),
    }[reason]()
    assert frames(stream)[1:] == [{"event": "stream.recovery_required", "data": f'{{"reason":"{reason}"}}'}]
    assert stream.pull() is None
    for reply in (connect(steam, cursor), get(steam, "/events", after=cursor)):
        assert (reply.status, reply.json()["error"]["reason"]) == (410, reason)
    assert get(steam, "/events", after=steam.cursor()).status == 200


def test_heartbeats_closing_and_revocation(steam):
    stream = connect(steam).stream
    drain(stream)
    steam.clock.now += 15
    assert drain(stream) == b": heartbeat\n\n"
    event = steam.finish()
    steam.close_streams("drain", 250)
    steam.finish()
    assert [frame["event"] for frame in frames(stream)] == [event.type, "stream.closing"]
    stream = connect(steam).stream
    steam.revoke_key(steam.key)
    assert frames(stream)[-1]["event"] == "stream.authorization_revoked"
    assert error(connect(steam)) == (401, "unauthenticated")


def test_a_fault_cuts_a_frame(steam):
    steam.write(1)
    whole = drain(connect(steam, steam.cursor(0)).stream)
    steam.faults.add("/stream", truncate=len(whole) - 9)
    stream = connect(steam, steam.cursor(0)).stream
    assert (drain(stream), stream.pull()) == (whole[:-9], None)


def test_an_uncaptured_event_leaves_only_a_notice(steam):
    steam.finish(captured=False)
    page = get(steam, "/events", after=steam.cursor(0)).json()
    assert (page["items"], [notice["kind"] for notice in page["coverage"]]) == ([], ["capture_gap"])


def test_the_rate_limit_says_when_to_come_back(steam):
    steam.limits.requests_per_window, steam.limits.window_seconds = 1, 10
    allowed, limited = (get(steam, "/events/checkpoint") for _ in range(2))
    assert (allowed.status, limited.status) == (200, 429)
    steam.clock.now += int(limited.headers["retry-after"])
    assert get(steam, "/events/checkpoint").status == 200


def test_a_socket_gets_the_backlog_and_then_new_events(steam):
    steam.write(1000)
    headers = {"X-API-Key": steam.key, "Accept": "text/event-stream", "Last-Event-ID": steam.cursor(0)}
    with Server(steam) as server, closing(HTTPConnection("127.0.0.1", server.port, timeout=5)) as connection:
        connection.request("GET", f"/v2/projects/{steam.project_id}/events/stream", headers=headers)
        response = connection.getresponse()
        backlog = [response.readline() for _ in range(4 * 1001)]
        assert backlog[-3] == f"id: {steam.cursor()}\n".encode()
        event = steam.finish()
        steam.close_streams()
        assert event.json in response.read()
