"""Ways to bring a stream to each halt, and to talk to a command as a terminal does."""

import contextlib
import json
import os
import pty
import re
import select
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from consumer.base import runtime
from consumer.net.listener import Listener, Outgoing
from consumer.reader import Mirror
from consumer.sandbox import Server, SteamCall
from tests.engine.support import move_checkpoint
from tests.support import eventually, free_port
from tests.support.world import STREAM

APPLY = ("reconcile", STREAM, "--allow-revived", "--apply", "--evidence", "INC-1")


def loaded(world, records=30):
    ids = world.source.write(records, "creates", words=5)
    world.once()
    return ids


def lose_writes(world, records=30, **restore):
    """Restores the source and writes on past the mirror. Returns what the mirror holds."""
    ids = loaded(world, records)
    backup = world.qilbee.backup()
    for record_id in ids[:3]:
        world.source.update(record_id, "a lost update")
    world.source.delete(ids[3])
    world.source.write(5, "creates", words=5)
    world.once()
    world.restore(backup, **restore)
    world.source.update(ids[0], "the same revision, with another body")
    world.source.write(12, "creates", words=5)
    return world.mirror()


def witness_missing(world):
    loaded(world)
    world.destination.lose()


def checkpoint_missing(world):
    loaded(world)
    world.qilbee.state.progress.checkpoints.clear()
    world.qilbee.state.progress.receipts.clear()


def checkpoint_ahead(world):
    loaded(world)
    world.source.write(10, "mixed")
    move_checkpoint(world, world.source.tip, "by hand")


def checkpoint_rewound(world):
    loaded(world)
    move_checkpoint(world, 5, "by hand")


def drift_found(world):
    def write_with_no_event():
        with world.source.unjournaled():
            world.source.create("no event names this")

    world.source.write(30, "creates", words=5)
    world.faults.add("/query", after=write_with_no_event)


CAUSES = {
    "history_incompatible": lose_writes,
    "witness_missing": witness_missing,
    "checkpoint_missing": checkpoint_missing,
    "checkpoint_ahead": checkpoint_ahead,
    "checkpoint_rewound": checkpoint_rewound,
    "drift_found": drift_found,
}


def halted(world, reason="history_incompatible", **options):
    CAUSES[reason](world, **options)
    world.once(code=3)
    assert world.state() == ("halted", reason)
    return world.mirror()


def exported(world, name="lost.jsonl"):
    world.run("history", STREAM, "--export", name)
    return [json.loads(line) for line in (world.folder / name).read_text().splitlines()]


def displaced_by(before, after):
    """The texts that an export must hold, when the source has lost all that changed in the mirror."""
    return {key: json.loads(text) for key, text in before.items() if text != after.get(key)}


def texts_in(rows):
    return {row["record_id"]: row["record"] for row in rows if row["record"]}


def retry_at_once():
    runtime.delay = lambda *_, **__: 0


def attach(name):
    for descriptor in (0, 1, 2):
        os.dup2(os.open(name, os.O_RDWR | os.O_NOCTTY), descriptor)
    sys.stdin, sys.stdout = open(0, closefd=False), open(1, "w", closefd=False)  # noqa: SIM115


def on_a_terminal(world, *arguments, typed=""):
    """Returns the exit code, and all that was shown."""
    ours, theirs = pty.openpty()
    shown = bytearray()

    def ended():
        code = process.code
        while select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 65536))
        return code is not None

    try:
        os.write(ours, typed.encode())
        process = world.start(*arguments, before=partial(attach, os.ttyname(theirs)), env={"TERM": "xterm"})
        eventually(ended)
        return process.code, shown.decode()
    finally:
        os.close(ours)
        os.close(theirs)


@contextlib.contextmanager
def steamcall_stream(world):
    """Makes a stand-in SteamCall the source of the world's stream."""
    with Server(steamcall := SteamCall()) as server:
        world.use_key(steamcall.key)
        world.stream.clear()
        world.stream.update(source="steamcall", url=server.url, api_key_file="api.key", project_id=steamcall.project_id)
        steamcall.write(10)
        yield steamcall


def sections(page):
    """The text under each second-level heading of a page of the docs."""
    parts = re.split(r"^## (.+)\n", (Path(__file__).parents[2] / "docs" / page).read_text(), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def blocks(text, language):
    """Its code blocks, with the names of this world in place of the examples and the placeholders."""
    filled = {"search-cache": STREAM, "STREAM": STREAM, "NAME": "indexer", "REF": "INC-1234"}
    text = re.sub(rf"\b({'|'.join(filled)})\b", lambda found: filled[found[0]], text)
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@contextlib.contextmanager
def webhook(world, **settings):
    """Adds the webhook `indexer`. Its receiver answers with `status`, which starts as 503."""
    receiver, port = SimpleNamespace(status=503), free_port()
    listener = Listener(f"127.0.0.1:{port}", lambda _: Outgoing(receiver.status), what="test", body_bytes_max=2**20)
    (world.folder / "hook.secret").write_text("whsec_" + "c2VjcmV0" * 4)
    world.config["webhooks"] = {
        "indexer": {"url": f"http://127.0.0.1:{port}/", "secret_file": "hook.secret", **settings}
    }
    listener.start()
    with contextlib.closing(listener):
        yield receiver


def reader(world, **options):
    return Mirror(world.destination.url, schema=world.destination.settings.get("schema"), **options)
