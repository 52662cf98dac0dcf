import contextlib
import re
import sqlite3
from pathlib import Path


def test_the_documented_purge_leaves_no_word_of_a_deleted_record(world):
    def lingers():
        return any(b"zanzibar" in path.read_bytes() for path in world.folder.glob("mirror.db*"))

    record = world.source.create("zanzibar")
    world.once()
    world.source.delete(record)
    world.once()
    assert lingers()
    [script] = re.findall(r"```sql\n(.*?)```", (Path(__file__).parents[2] / "docs/guarantees.md").read_text(), re.S)
    with contextlib.closing(sqlite3.connect(world.destination.path)) as db:
        db.execute("PRAGMA secure_delete = OFF")  # the default of most builds
        db.executescript(script)
    assert not lingers()
