"""The examples in the docs run as they are."""

import contextlib
import json
import runpy
import shutil
import sqlite3
import subprocess
import sys
from collections import Counter

import pytest

from tests.effects.support import EXAMPLES, SECRET
from tests.support import free_port


@pytest.mark.both
def test_tag_counts_equal_the_servers_after_changes_and_a_reconcile(world):
    shutil.copy(EXAMPLES / "tag_counts.py", world.folder)
    world.stream["handler"] = "tag_counts:apply"
    world.source.write(100, "mixed")
    world.source.create(tags=["tea", "tea"])
    world.once()
    backup = world.qilbee.backup()
    world.source.write(200, "mixed")
    world.source.create(tags=["lost\0"])
    world.once()
    world.restore(backup)
    world.run("reconcile", "cache", "--allow-revived", "--apply", "--evidence", "INC-1")
    world.run("backfill", "cache", "--to", "handler")
    tags = Counter(tag for text in world.source.visible().values() for tag in set(json.loads(text)["payload"]["tags"]))
    assert dict(world.rows("SELECT tag, records FROM tag_counts")) == tags


def test_the_handlers_own_test_passes(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(EXAMPLES / "test_tag_counts.py")["test_counts_follow_updates_and_removals"]()


def test_the_receiver_keeps_a_cache(world):
    port, cache = free_port(), world.folder / "cache.db"
    (world.folder / "hook.secret").write_text(SECRET)
    world.config["webhooks"] = {"cache": {"url": f"http://127.0.0.1:{port}/", "secret_file": "hook.secret"}}
    world.source.write(100, "mixed")
    command = [sys.executable, EXAMPLES / "cache_receiver.py", str(port), "hook.secret", cache]
    with subprocess.Popen(command, cwd=world.folder) as receiver:
        try:
            world.once()
        finally:
            receiver.kill()
    with contextlib.closing(sqlite3.connect(cache)) as db:
        assert {key for (key,) in db.execute("SELECT record_id FROM cache")} == set(world.source.visible())


def test_the_package_exports_its_types_without_importing_them_first():
    probe = "import sys, consumer; assert 'msgspec' not in sys.modules; from consumer import *; print(Batch, Mirror)"
    assert b"reader.Mirror" in subprocess.run([sys.executable, "-c", probe], capture_output=True, check=True).stdout
