"""A worker loads the code of a feature only if its config or its mirror uses that feature."""

import os
import re
import subprocess
import sys

from tests.support import eventually

FEATURES = (
    *("consumer.delivery", "consumer.store.cursors"),
    *("consumer.recovery", "consumer.losses", "consumer.store.kept", "consumer.engine.commands"),
    *(f"consumer.sources.qilbeedb.{name}" for name in ("put_back", "surviving", "causes", "writes", "admin", "setup")),
    *("consumer.store.migrations.from_format", "consumer.store.moving"),
    *("consumer.store.postgres", "psycopg", "redis"),
    "consumer.sources.steamcall.",  # The package itself describes a view that every mirror has.
    *("consumer.app.discovery", "consumer.app.inbox", "consumer.ops.page", "consumer.sandbox"),
)


def imported_by_a_daemon(world):
    """Runs a daemon in a new interpreter until it has applied a change and read its facts. Returns what it imported."""
    world.config["ops"] = {"listen": f"127.0.0.1:{world.port}"}
    command, log = [sys.executable, "-m", "consumer", "run", "--config", world.save()], world.folder / "imports.log"
    with log.open("w") as err, subprocess.Popen(command, stderr=err, env=os.environ | {"PYTHONVERBOSE": "1"}) as daemon:
        try:
            eventually(lambda: "\nconsumer_database_size_bytes " in (world.get("/metrics") or (0, ""))[1])
            world.source.create()
            world.until_in_step()
        finally:
            daemon.terminate()
    assert daemon.returncode == 0
    return set(re.findall(r"^import '([\w.]+)'", log.read_text(), re.MULTILINE))


def test_a_worker_with_one_stream_on_sqlite_loads_no_other_feature(world):
    world.source.write(20)
    creating = imported_by_a_daemon(world)
    assert {"consumer.engine.follow", "consumer.ops.monitor", "consumer.store.migrations"} <= creating
    assert not {name for name in creating if name.startswith(FEATURES)}
    restarted = imported_by_a_daemon(world)
    assert not {name for name in restarted if name.startswith((*FEATURES, "consumer.store.migrations"))}
