"""Following by the stream and by replay, through what networks and servers do."""

import random
import time

import pytest

from consumer import Mirror
from consumer.errors import Misconfigured
from consumer.sandbox.steamcall.project import EventStream
from tests.support import eventually
from tests.support.world import STREAM


@pytest.mark.both
@pytest.mark.parametrize("way", ["sse", "replay"])
def test_each_event_is_applied_once_and_notices_are_learnt(world, way):
    world.stream["follow"] = way
    world.count_events()
    daemon = world.follow()
    events = world.steam.write(5000 if way == "sse" else 300)
    world.steam.emit(events[0])
    world.steam.emit(events[-1])
    world.until_in_step()
    assert world.counted() == {event.id: 1 for event in events}
    world.steam.add_coverage("new\0kind")
    eventually(lambda: world.gaps() == ["new\\x00kind"])
    assert bool(world.steam.count("/stream")) == (way == "sse")
    assert "consumer_pending_positions{" not in world.get("/metrics")[1]
    assert daemon.stop().code == 0


def test_its_refreshes_are_read_and_not_searched(world):
    world.once()
    world.steam.write(3)
    world.once()
    with Mirror(world.destination.path) as mirror:
        assert len(list(mirror.records(STREAM))) == 3
        with pytest.raises(Misconfigured, match="no text to search"):
            mirror.search(STREAM, "complete")


@pytest.mark.parametrize("killed", [False, True])
def test_a_notice_on_a_page_that_the_stream_has_passed_is_learnt(world, killed):
    def on_one_page(page):
        if any(item["event"]["id"] == marked.id for item in page["items"]):
            page["coverage"] = [{"kind": "capture_gap"}]

    world.stream["poll_seconds"] = 3600 if killed else 0.05
    daemon = world.follow()
    with world.steam.lock:
        marked = world.steam.write(250)[120]
        world.faults.add("/events", rewrite=on_one_page, times=None)
    world.until_in_step()
    if killed:
        daemon.kill()
        world.once()
    eventually(lambda: world.gaps() == ["capture_gap"])


@pytest.mark.both
def test_after_cut_frames_kills_and_duplicate_webhooks_the_handler_has_seen_each_event_once(world):
    chance, events = random.Random(7), []
    world.count_events()
    world.receive_webhooks()
    world.once()
    for _ in range(3):
        world.faults.clear()
        cuts = [world.faults.add("/stream", truncate=chance.randrange(700, 9000)) for _ in range(2)]
        events += world.steam.write(400)
        daemon = world.start()
        for event in chance.sample(events, 3) * 2:
            assert world.deliver(event) == 204
        eventually(lambda cuts=cuts: cuts[-1].fired)
        time.sleep(chance.uniform(0, 0.15))
        daemon.kill()
    world.start()
    world.until_in_step()
    eventually(lambda: not world.rows("SELECT 1 FROM witness_inbox WHERE event IS NOT NULL"))
    assert world.counted() == {event.id: 1 for event in events}


def test_a_stream_that_ends_before_its_first_event_or_inside_an_id_resumes_from_the_applied_cursor(world):
    world.once()
    world.steam.write(3)
    whole = EventStream(world.steam, world.steam.key, 0)
    opening, frames = whole.pull(), whole.pull()
    for size in (0, len(opening), len(opening) + frames.rindex(b"\nid: ") + 9):
        world.faults.add("/stream", truncate=size)
    world.start()
    world.until_in_step()


def test_a_closing_frame_reconnects_after_its_delay_and_is_no_trouble(world):
    daemon = world.follow()
    world.steam.write(2)
    closed_at = time.monotonic()
    world.steam.close_streams("slow_consumer", retry_after_ms=300)
    world.steam.write(2)
    world.until_in_step()
    assert time.monotonic() - closed_at >= 0.3
    assert world.steam.count("/stream") == 4  # two of them checked the cursor
    assert daemon.logs("retrying") == []


def test_a_silent_stream_is_given_up_and_heartbeats_count_as_verification(world):
    world.stream["idle_seconds"] = 0.5
    world.follow()
    eventually(lambda: world.steam.count("/stream") > 1)
    world.steam.limits.heartbeat_seconds = 0.05
    since = time.time() + 1.5
    metric = f'consumer_last_verified_timestamp_seconds{{stream="{STREAM}"}} '
    eventually(lambda: float(world.get("/metrics")[1].partition(metric)[2].split()[0]) > since)
    world.until_state("following")


def test_a_stream_that_joins_at_the_present_skips_nothing(world):
    world.once()
    world.steam.write(150)
    answer = world.steam.answer

    def behind_a_proxy(request):
        request.headers.pop("last-event-id", None)
        return answer(request)

    world.steam.answer = behind_a_proxy
    world.follow()
    world.steam.write(1)
    world.until_in_step()


@pytest.mark.parametrize(
    "fault",
    [
        {"status": 302, "headers": {"location": "/elsewhere"}},
        {"status": 200, "body": "<html>"},
        {"status": 503, "body": "{}"},
        {"status": 429, "headers": {"retry-after": "1"}},
    ],
    ids=["redirect", "media type", "unavailable", "rate limit"],
)
def test_a_stream_that_does_not_open_is_tried_again(world, fault):
    world.once()
    world.steam.write(2)
    times = []
    world.faults.add("/stream", **fault, after=lambda: times.append(time.monotonic()))
    daemon = world.start()
    world.until_in_step()
    assert time.monotonic() - times[0] >= int(fault.get("headers", {}).get("retry-after", 0))
    assert bool(daemon.logs("retrying")) == (fault["status"] < 400)  # a busy one is only sent again
    assert not world.steam.count("/elsewhere")


def test_an_endless_line_ends_the_connection_and_keeps_the_events_before_it(world):
    world.follow()
    world.steam.write(2)
    world.steam.push(b"data: " + b"x" * 2**24)
    world.steam.write(2)
    world.until_in_step()
    assert world.steam.count("/stream") == 5  # three of them checked the cursor


@pytest.mark.parametrize("way", ["sse", "replay"])
def test_another_projects_event_halts_with_the_cursor_before_it(world, way):
    world.stream["follow"] = way
    world.steam.add_coverage()
    world.follow()
    event = world.steam.finish()
    world.until_in_step()
    world.steam.emit(event, id="evt_" + "0" * 32, project_id="prj_" + "0" * 32)
    world.until_state("halted", "protocol_violation")
    assert world.cursor() == world.steam.cursor(1)
    world.run("resume", STREAM, code=3)
    assert world.run("diagnose", STREAM, "--json", code=3).json()["witness_status"] == "compatible"


def test_once_ends_however_busy_the_project_is(world):
    world.once()
    world.steam.write(150)
    world.faults.add("/events", before=lambda: world.steam.write(100), delay=0.05, times=None)
    world.once()
    assert 150 <= len(world.held()) < world.steam.tip


@pytest.mark.parametrize("status", [401, 403, 404, 409])
def test_an_authority_error_blocks(world, status):
    world.faults.add(status=status, body=f'{{"key": "{world.steam.key}"}}', times=None)
    assert world.steam.key not in world.once(code=4).err
    assert world.steam.count() == 1


def test_a_revoked_key_blocks_until_its_file_changes_and_a_conflict_until_resume(world):
    world.follow()
    world.steam.revoke_key(world.steam.key)
    world.until_state("blocked", "unauthorized")
    world.steam.write(2)
    world.faults.add("/stream", status=409)
    (world.folder / "api.key").write_text(world.steam.issue_key())
    eventually(lambda: "409" in world.status()["message"])
    assert world.held() == {}
    world.run("resume", STREAM)
    world.until_in_step()
