import subprocess
import sys

from consumer.store import open_database

PROBE = """import sys
from consumer.store import fencing, open_database
open_database(sys.argv[1], "create").close()
print(*[name for name in sys.modules if name.startswith("consumer.store.")])"""


def loaded_by_opening(path):
    found = subprocess.run([sys.executable, "-c", PROBE, path], capture_output=True, text=True, check=True)
    return {part for name in found.stdout.split() for part in name.split(".")}


def test_only_a_mirror_that_needs_a_change_loads_the_migrations(tmp_path):
    path = str(tmp_path / "mirror.db")
    assert "migrations" in loaded_by_opening(path)
    assert not loaded_by_opening(path) & {"migrations", "editor", "moving", "postgres", "kept", "cursors"}
    for change in ("DROP VIEW changes", "UPDATE witness_views SET definition = 'older' WHERE name = 'changes'"):
        database = open_database(path, "write")
        with database.write() as sql:
            sql.run(change)
        database.close()
        assert "migrations" in loaded_by_opening(path)
        assert "migrations" not in loaded_by_opening(path)
