import contextlib
import re
import sqlite3
from pathlib import Path

from tests.engine.support import following
from tests.support import eventually


def lingers(world, text):
    return any(text in path.read_bytes() for path in world.folder.glob("mirror.db*"))


def test_a_quiet_daemon_clears_a_deleted_records_text_from_its_files(world):
    record = world.source.create("The safe opens with 31-7-52")
    world.once()
    following(world)
    assert lingers(world, b"opens with 31-7-52")
    world.source.delete(record)
    eventually(lambda: not lingers(world, b"opens with 31-7-52"), 30, every=0.2)


def test_the_documented_purge_leaves_no_word_of_a_deleted_record(world):
    record = world.source.create("zanzibar")
    world.once()
    world.source.delete(record)
    world.once()
    assert lingers(world, b"zanzibar")
    [script] = re.findall(r"```sql\n(.*?)```", (Path(__file__).parents[2] / "docs/guarantees.md").read_text(), re.S)
    with contextlib.closing(sqlite3.connect(world.destination.path)) as db:
        db.execute("PRAGMA secure_delete = OFF")  # the default of most builds
        db.executescript(script)
    assert not lingers(world, b"zanzibar")
