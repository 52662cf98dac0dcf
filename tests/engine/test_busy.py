"""A server that is busy, slow, or behind a proxy that compresses."""

import gzip
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from consumer.net.http import PIECE_BYTES, BadEncoding, decoded
from tests.engine.support import Traffic, following, loaded, until_idle
from tests.engine.test_protocol import read_then_lose
from tests.support import eventually


def every_third(world, route, **fault):
    """Each fault queues the next."""
    world.faults.add(route, skip=2, after=lambda: every_third(world, route, **fault), **fault)


def compress_answers(service):
    """As a proxy would, flushing after each chunk of a stream."""
    handle = service.handle_holding

    def compressed(*request):
        reply, packer = handle(*request), zlib.compressobj(wbits=31)
        reply.headers = reply.headers | {"content-encoding": "gzip"}
        if reply.stream:
            pull = reply.stream.pull
            reply.stream.pull = lambda: (data := pull()) and packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH)
        else:
            reply.body = gzip.compress(reply.body)
        return reply

    service.handle_holding = compressed


@pytest.mark.parametrize("fault", [{"code": "retrieval_busy"}, {"status": 429, "body": "slow down"}], ids=str)
def test_a_busy_request_is_sent_again_and_nothing_is_dropped(world, fault):
    loaded(world)
    world.source.write(1000, "creates")
    traffic = Traffic(world)
    every_third(world, "", **fault)
    done = world.once()
    assert world.mirror() == world.source.visible()
    assert not done.logs("retrying") and not done.logs("discarded")
    assert sum(len(read.request["record_ids"]) for read in traffic.to("batch") if read.status == 200) == 1000


def test_a_proxy_that_answers_every_third_request_with_503_lets_a_load_and_a_backlog_through(world):
    every_third(world, "", status=503, body="Service Unavailable")
    for _ in range(2):
        world.source.write(1000, "mixed")
        world.once()
        assert world.mirror() == world.source.visible()


def test_a_proxys_503_between_a_read_and_its_diagnose_discards_the_read(world):
    read_then_lose(world, world.qilbee.restore)
    world.faults.add("/diagnose", skip=1, status=503, body="Service Unavailable")
    assert "503 that may hide a restart" in world.once().logs("discarded")[0]["message"]
    assert world.mirror() == world.source.visible()


@pytest.mark.slow
def test_a_server_that_stays_busy_shows_as_retrying(world):
    loaded(world)
    following(world)
    world.faults.add("/batch", code="retrieval_busy", times=None)
    world.source.create()
    world.until_state("retrying")
    assert "503 retrieval_busy" in world.status()["message"]
    world.faults.clear()
    until_idle(world)


def test_a_wait_longer_than_the_timeout_shows_as_retrying_at_once(world):
    world.faults.add("/identity", status=429, headers={"Retry-After": "200"})
    world.start()
    world.until_state("retrying")
    assert world.qilbee.count() == 1


# These limits are scaled down as a request of 5 s is scaled to 0.15 s, except for the daemon's own pulse.
HURRIED = {
    "consumer.app.daemon.ONCE_PATIENCE_SECONDS": 0.5,
    "consumer.app.daemon.PULSE_SECONDS": 0.05,
    "consumer.sources.qilbeedb.positions.LATE_SECONDS": 0.09,
}


@pytest.mark.slow
def test_slow_progress_is_progress(world):
    world.faults.add("", delay=0.15, times=None)
    for _ in range(2):
        world.source.write(100, "mixed")
        assert not world.once(constants=HURRIED).logs("discarded")
        assert world.mirror() == world.source.visible()


def test_a_404_from_a_proxy_is_retried_and_names_the_url(world):
    loaded(world)
    world.source.create()
    world.faults.add("/batch", status=404, body="404")
    assert "check url" in world.once().logs("retrying")[0]["message"]
    assert world.mirror() == world.source.visible()


def test_gzip_answers_are_decoded_and_so_are_errors(world):
    compress_answers(world.qilbee)
    for _ in range(2):
        world.source.write(300, "mixed")
        assert not world.once().logs("retrying")
    assert world.mirror() == world.source.visible()
    world.faults.add("/diagnose", code="storage_inconsistency")
    world.once(code=3)


@pytest.mark.parametrize(("encoding", "said"), [("gzip", "is not gzip"), ("br", "encoded as 'br'")])
def test_an_encoding_that_cannot_be_read_is_named(world, encoding, said):
    world.faults.add("/identity", headers={"Content-Encoding": encoding})
    daemon = world.start()
    assert said in eventually(lambda: daemon.logs("retrying"))[0]["message"]


@given(st.lists(st.sampled_from([0, 1, PIECE_BYTES, PIECE_BYTES * 2 + 1]), min_size=1, max_size=3), st.integers(1, 400))
def test_gzip_is_inflated_in_bounded_pieces_however_it_is_split(sizes, step):
    body = b"".join(gzip.compress(b"a" * size) for size in sizes)
    pieces = list(decoded((body[at : at + step] for at in range(0, len(body), step)), "gzip"))
    assert b"".join(pieces) == b"a" * sum(sizes) and all(0 < len(piece) <= PIECE_BYTES for piece in pieces)
    with pytest.raises(BadEncoding):
        list(decoded([body[:-1]], "gzip"))
