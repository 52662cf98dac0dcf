"""A restore in three lines, and what is left after it."""

import contextlib
import json
import time

from tests.commands.support import APPLY
from tests.support.world import STREAM

PUT_BACK = ("put-back", STREAM, "--apply", "--key-file", "writer.key")
REFUSED = ("reconcile", STREAM, "--apply", "--evidence", "INC-1")  # if a record is revived
RECOVER = (*REFUSED, "--put-back", "--key-file", "writer.key")


@contextlib.contextmanager
def lost(world):
    """The mirror applies the writes made inside, and then the source loses them."""
    (world.folder / "writer.key").write_text(world.qilbee.writer_key)
    world.source.activate()
    world.once()
    backup = world.qilbee.backup()
    yield
    world.once()
    world.restore(backup)
    time.sleep(0.002)  # no restore takes less than a tick of the server's clock


def reconcile(world, evidence="INC-1"):
    return world.run(*APPLY[:-1], evidence, "--json").json()


def recover(world, evidence="INC-1", *options):
    """Reconciles and puts back in one command, and returns the put-back's part of the result."""
    return world.run(*(it.replace("INC-1", evidence) for it in RECOVER), *options, "--json").json()["put_back"]


def kept(world):
    lines = world.run("history", STREAM, "--export", "-").out.splitlines()
    return {row["record_id"]: row for row in map(json.loads, lines)}


def causes(world):
    return {key: row["cause"] for key, row in kept(world).items()}


def put_back(world, *options):
    return world.run(*PUT_BACK, *options, "--json").json()


def counts(result):
    return [result[kind] for kind in ("creates", "updates", "reviews", "deletes")]


def left_alone(result):
    return {row["record_id"]: row["reason"] for row in result["left_alone"]}


def records(world):
    return [json.loads(text) for text in world.source.visible().values()]


def texts(world):
    return sorted(record["payload"]["content"]["primary"] for record in records(world))


def stored_text(world):
    return "".join(text for (text,) in world.rows("SELECT record FROM witness_displaced WHERE record IS NOT NULL"))
