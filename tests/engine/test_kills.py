"""`kill -9` at random moments, under load."""

import json
import random
import threading
import time

import pytest

from tests.support import eventually

pytestmark = pytest.mark.both


def rows_match_the_witness(world):
    """In one snapshot: the count of rows is stored with the witness, so a torn write would part them."""
    found = world.rows("SELECT progress, (SELECT count(*) FROM witness_records) FROM witness_streams")
    return all(json.loads(progress).get("records", 0) == count for progress, count in found)


@pytest.mark.parametrize("rounds", [8, pytest.param(200, marks=[pytest.mark.slow, pytest.mark.timeout(900)])])
@pytest.mark.slow
def test_kills_lose_nothing_and_the_checkpoint_never_passes_the_mirror(world, rounds):
    chance, done = random.Random(1), threading.Event()
    world.source.write(2000, "mixed")

    def keep_writing():
        while not done.wait(0.02):
            world.source.write(10, "all", words=10)

    writer = threading.Thread(target=keep_writing)
    writer.start()
    positions = []
    try:
        for number in range(rounds):
            daemon = world.start()
            if number % 4 == 3:  # or every kill might come before its first write
                eventually(lambda: (world.witness()[0] or 0) > positions[-1], every=0.002)
            requests = world.qilbee.count() + chance.randrange(25)
            eventually(lambda requests=requests: world.qilbee.count() >= requests, every=0.002)
            time.sleep(chance.uniform(0, 0.02))
            assert daemon.kill().code == -9
            committed, applied = world.checkpoint(), world.witness()[0]
            assert (committed or 0) <= (applied or 0) and rows_match_the_witness(world)
            positions.append(applied or 0)
    finally:
        done.set()
        writer.join()
    assert positions == sorted(positions) and positions[-1] > positions[0]
    world.once()
    world.until_in_step()
    assert world.rows("SELECT count(*) FROM witness_history WHERE kind = 'halted'") == [(0,)]
