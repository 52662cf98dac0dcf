"""Replicas of the daemon, a busy source, and a count of what the handler saw."""

import contextlib
import json
import signal
import threading

from tests.effects.support import COUNTING, use_handler
from tests.support import eventually, free_port
from tests.support.world import STREAM

# Says that it has been entered, and stays inside its transaction for as long as a file named after the stream exists.
PAUSING = """
    while os.path.exists(f"pause-{batch.stream}"):
        open(f"paused-{batch.stream}", "w").close()
        time.sleep(0.02)
"""


def replica(world, *arguments, url=None):
    """A daemon with a port of its own."""
    port = free_port()
    env = {"CONSUMER_OPS__LISTEN": f"127.0.0.1:{port}"} | ({"CONSUMER_DESTINATION__URL": url} if url else {})
    daemon = world.start("run", *arguments, env=env)
    daemon.port = port
    return daemon


def states(world, daemon):
    """As that daemon itself shows them."""
    answer = world.get("/status", daemon.port)
    return {it["name"]: it["state"] for it in json.loads(answer[1])["streams"]} if answer else {}


def until_shown(world, daemon, state, stream=STREAM, seconds=20):
    eventually(lambda: states(world, daemon).get(stream) == state, seconds, every=0.05)


def pair(world, writer_url=None):
    """A writer and its standby."""
    writer = replica(world, url=writer_url)
    until_shown(world, writer, "following")
    standby = replica(world)
    until_shown(world, standby, "standby")
    return writer, standby


def count_events(world):
    """From an empty journal, so that every event reaches the handler."""
    world.source.activate()
    use_handler(world, COUNTING, PAUSING)


def assert_each_event_counted_once(world):
    world.until_in_step()
    assert world.rows("SELECT count(*), max(times) FROM counted") == [(world.source.tip, 1)]


def pause_handler(world, stream=STREAM, source=None):
    (world.folder / f"pause-{stream}").touch()
    (source or world.source).write(1, "creates")
    eventually((world.folder / f"paused-{stream}").exists)


def unpause_handler(world, stream=STREAM):
    (world.folder / f"pause-{stream}").unlink()


@contextlib.contextmanager
def busy(world):
    done = threading.Event()

    def write():
        while not done.wait(0.05):
            world.source.write(2, "mixed", words=5)

    thread = threading.Thread(target=write)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def until_applying(world, seconds=20):
    """Until an event that is written from now on has reached the mirror."""
    tip = world.source.tip
    eventually(lambda: world.witness()[0] > tip, seconds, every=0.05)


def add_streams(world, count, **settings):
    """Returns each one's records at the source, by the stream's name."""
    sources = {}
    for name in (f"agent-{number:03}" for number in range(count)):
        world.add_stream(name, name, **settings)
        sources[name] = world.qilbee.partition(agent_id=name)
        sources[name].write(1, "creates")
    return sources


def reload(world, daemon, event="reloaded"):
    """Returns what it logged."""
    before = len(daemon.logs(event))
    daemon.signal(signal.SIGHUP)
    return eventually(lambda: daemon.logs(event)[before:])[0]["message"]
