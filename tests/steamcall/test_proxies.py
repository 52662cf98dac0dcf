"""SteamCall when it is busy, behind a proxy, or without the replay route that we assume."""

import gzip

import pytest
from msgspec import Raw

from tests.engine.test_busy import compress_answers, every_third
from tests.support import eventually
from tests.support.world import STREAM


@pytest.mark.parametrize("way", ["sse", "replay"])
def test_busy_and_compressed_answers_are_no_trouble(world, way):
    world.stream["follow"] = way
    compress_answers(world.steam)
    every_third(world, "", status=503)
    world.steam.write(350)
    daemon = world.follow()
    for _ in range(2):
        world.steam.write(150)
        world.until_in_step()
    assert not daemon.logs("retrying")


def test_a_stream_that_inflates_to_gigabytes_is_cut_off_at_the_line_limit(world):
    world.once()
    bomb = {"headers": {"content-type": "text/event-stream", "content-encoding": "gzip"}, "status": 200}
    world.faults.add("/stream", skip=1, body=gzip.compress(b"x" * 2**24) * 500, **bomb)
    world.steam.write(2)
    daemon = world.start()
    assert "32,768 characters" in eventually(lambda: daemon.logs("retrying"))[0]["message"]
    world.until_in_step()


@pytest.mark.parametrize("route", ["/checkpoint", "/refreshes", "/stream"])
def test_a_404_that_is_not_json_is_retried_and_names_the_settings(world, route):
    world.steam.write(2)
    world.faults.add(route, status=404, body="404 page not found")
    assert "url and project_id" in world.once().logs("retrying")[0]["message"]
    assert world.held() == world.served()


def test_a_proxys_404_does_not_pass_for_a_refresh_that_is_gone(world):
    key = world.steam.begin()
    world.once()
    world.steam.finish(key, captured=False)
    world.faults.add("/refreshes", rewrite=lambda page: page | {"items": []}, times=None)
    world.faults.add(key, status=404, body="Not Found")
    world.reconcile()
    assert world.held() == world.served()


def test_a_stream_loads_follows_halts_and_recovers_without_the_replay_route(world):
    world.faults.add("/events", status=404, times=None)
    world.steam.write(3)
    backup, daemon = world.steam.backup(), world.follow()
    world.steam.write(2)
    world.until_in_step()
    daemon.stop()
    assert world.run("diagnose", STREAM, "--json").json()["witness_status"] == "compatible"
    world.steam.restore(backup)
    world.start()
    world.until_state("halted", "recovery_required")
    world.run("resume", STREAM, code=3)
    world.reconcile()
    key = world.steam.finish().refresh_id
    eventually(lambda: key in world.held())


def test_a_stream_that_opens_with_a_recovery_frame_refuses_the_cursor(world):
    world.once()
    frame = 'event: stream.recovery_required\ndata: {"reason":"restore"}\n\n'
    world.faults.add("/stream", status=200, headers={"content-type": "text/event-stream"}, body=f": hello\n{frame}")
    assert "restore" in world.once(code=3).logs("halted")[0]["message"]


@pytest.mark.parametrize("way", ["sse", "replay"])
def test_an_unknown_member_of_an_event_may_be_nested_deeply(world, way):
    world.stream["follow"] = way
    daemon, event = world.follow(), world.steam.finish()
    world.steam.emit(event, id="evt_" + "0" * 32, more=Raw(b"[" * 5000 + rb'"\ud800"' + b"]" * 5000))
    world.until_in_step()
    assert not daemon.logs("retrying")


def test_replay_mode_never_opens_a_stream(world):
    world.stream["follow"] = "replay"
    for _ in range(2):
        world.steam.write(2)
        world.once()
    assert world.held() == world.served() and not world.steam.count("/stream")
