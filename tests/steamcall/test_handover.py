"""The first load: checkpoint, listing, then events."""

import itertools
import time
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.support import eventually
from tests.support.world import STREAM


def listing_queries(world):
    return [parse_qs(urlsplit(target).query) for _, target in world.requests if "/refreshes?" in target]


@pytest.mark.both
def test_refreshes_that_finish_during_the_listing_are_not_lost(world):
    early = world.steam.begin()
    world.steam.write(250)
    late, events = world.steam.begin(), []
    world.faults.add("/refreshes", after=lambda: events.extend(map(world.steam.finish, [early, late, None])))
    world.count_events()
    world.once()
    assert world.held() == world.served()
    assert world.counted() == {event.id: 1 for event in events}
    assert world.requests[0][1].endswith("/checkpoint")
    assert {method for method, _ in world.requests} == {"GET"}
    assert len({query["updated_since"][0] for query in listing_queries(world)}) == 1
    assert world.gaps() == []
    assert world.run("verify", STREAM, "--json").json()["compared"] == 253


@pytest.mark.both
def test_unavailable_history_is_neither_success_nor_failure_until_an_event_tells(world):
    lost = world.steam.write(250)[0].refresh_id
    world.steam.lose_history(lost)
    world.once()
    assert world.held()[lost] == (None, None, False)
    assert world.gaps() == ["history_unavailable"]
    world.steam.finish(lost, "private")
    world.once()
    assert world.held()[lost] == ("completed", "private", True)


@pytest.mark.parametrize("budget", [{"listing_pages": 3}, {"listing_seconds": 0.2}])
def test_a_listing_that_pages_for_ever_is_cut_short_and_says_so(world, budget):
    world.steam.write(1)
    page = world.steam.handle(
        "GET",
        f"/v2/projects/{world.steam.project_id}/refreshes?updated_since={time.strftime('%FT%TZ', time.gmtime())}",
        {"x-api-key": world.steam.key},
    )
    numbers = itertools.count()
    endless = {"status": 200, "body": page.body, "times": None, "delay": 0.02}
    world.faults.add("/refreshes", **endless, rewrite=lambda it: it | {"next_cursor": f"p{next(numbers)}"})
    world.stream.update(budget)
    world.once()
    assert world.gaps() == ["listing_cut_short"]
    assert next(numbers) <= budget.get("listing_pages", 11)


@pytest.mark.parametrize("route", ["/stream", "/refreshes"])
@pytest.mark.parametrize("code", ["event_recovery_required", "invalid_cursor"])
def test_a_refused_cursor_repeats_the_handover_and_leaves_a_gap(world, route, code):
    world.steam.write(3)
    world.faults.add(route, code=code, after=world.steam.finish)
    world.once()
    world.until_in_step()
    assert world.gaps() == ["handover_repeated"]


def test_three_refusals_halt_and_a_later_reconcile_loads(world):
    world.steam.write(3)
    world.faults.add("/stream", status=410, body="not json", times=None)
    world.once(code=3)
    assert world.state() == ("halted", "recovery_required")
    assert world.steam.count("/refreshes") == 3
    assert world.held() == {}
    world.faults.clear()
    world.reconcile()
    world.until_in_step()


@pytest.mark.parametrize("restored", [False, True])
def test_a_killed_load_goes_on_where_it_was_or_starts_over_after_a_restore(world, restored):
    world.steam.write(450)
    held = world.faults.add("/refreshes", delay=60, skip=3)
    daemon = world.start()
    eventually(lambda: held.fired and world.progress().get("records") == 300)
    daemon.kill()
    world.faults.clear()
    world.requests.clear()
    if restored:
        world.steam.restore(world.steam.backup())
    world.once()
    world.until_in_step()
    assert any("cursor" not in query for query in listing_queries(world)) == restored
    assert world.gaps() == ["handover_repeated"] * restored


def test_a_listing_that_lacks_a_needed_field_fails_loudly(world):
    world.faults.add("/refreshes", rewrite=lambda page: {"items": [], "next_cursor": None})
    assert "complete" in world.once(code=3).err
    assert world.state() == ("halted", "protocol_violation")
