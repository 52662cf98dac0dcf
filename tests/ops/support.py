"""Reading the daemon's port, and bringing a stream into the states that the tests look at."""

import json
import re
import socket
from html import unescape

from prometheus_client.parser import text_string_to_metric_families

from tests.support import eventually

HANGING_HANDLER = """
import os, time

def apply(batch, db):
    while os.path.exists("hang"):
        time.sleep(0.05)
"""


def scrape(world, port=None):
    """Every sample. There are none while the port is closed."""
    _, text = world.get("/metrics", port) or (None, "")
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def figure(world, name, port=None, **labels):
    """The value of the one sample that has these labels, or None. Samples come in no fixed order."""
    found = [it.value for it in scrape(world, port) if it.name == name and labels.items() <= it.labels.items()]
    assert len(found) <= 1, f"{name} has several samples with the labels {labels}"
    return found[0] if found else None


def statuses(world):
    _, text = world.get("/status") or (None, '{"streams": []}')
    return json.loads(text)["streams"]


def commands(html):
    """Those that the page offers to copy, each once."""
    marked = re.findall(r'<code class="command"[^>]*>(.*?)</code>', html)
    return list(dict.fromkeys(unescape(re.sub("</?span>", "", it)) for it in marked))


def following(world, **options):
    world.source.write(20, "creates")
    daemon = world.start(**options)
    world.until_in_step()
    eventually(lambda: figure(world, "consumer_state", stream="cache", state="following"))
    return daemon


def lose_history(world):
    backup = world.qilbee.backup()
    world.source.write(10, "creates")
    world.until_in_step()
    world.restore(backup)
    world.until_state("halted", "history_incompatible")


def hanging_handler(world):
    """Gives the stream a handler that hangs while the returned file exists."""
    (world.folder / "hanging.py").write_text(HANGING_HANDLER)
    world.stream["handler"], world.config["ops"]["stuck_seconds"] = "hanging:apply", 1
    return world.folder / "hang"


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=20)


def rest_of(peer):
    with peer, peer.makefile("rb") as answer:
        return answer.read()


def exchange(port, request):
    peer = connect(port)
    peer.sendall(request)
    return rest_of(peer)
