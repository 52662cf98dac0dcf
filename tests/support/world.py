"""A folder with a config, a destination and a stand-in QilbeeDB, and the commands that run in it."""

import contextlib
import json
import os
import signal
import sqlite3
import urllib.error
import urllib.request

import psycopg

from consumer.sandbox import Qilbee, Server
from tests.support import eventually, free_port
from tests.support.processes import PooledProcess, Process

STREAM = "cache"


def toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(k)} = {toml(v)}" for k, v in value.items() if v is not None) + " }"
    return json.dumps(value, ensure_ascii=False)


class World:
    """Change `config` as you like: each command writes it out first."""

    def __init__(self, folder, destination):
        self.folder, self.destination = folder, destination
        self.qilbee = Qilbee()
        self.source = self.qilbee.partition()
        self.faults = self.qilbee.faults
        self.server = Server(self.qilbee, port=free_port()).start()
        self.port = free_port()
        self.processes = []
        self.use_key(self.qilbee.key)
        ops = {"listen": f"127.0.0.1:{self.port}"}
        self.config = {"destination": dict(destination.settings), "ops": ops, "streams": {}}
        self.stream = self.add_stream(STREAM, "clerk")

    def add_stream(self, name, agent_id, **settings):
        """Returns its settings. Its records are in `qilbee.partition(agent_id=agent_id)`."""
        self.config["streams"][name] = {
            "source": "qilbeedb",
            "url": self.server.url,
            "api_key_file": "api.key",
            "tenant_id": "acme",
            "subject_id": "search-service",
            "scope": {"project_id": "shop", "agent_id": agent_id, "visibility": "shared"},
            "poll_seconds": 0.05,
            "commit_seconds": 0.05,
            **settings,
        }
        return self.config["streams"][name]

    def use_key(self, key):
        (self.folder / "new.key").write_text(key + "\n")
        (self.folder / "new.key").replace(self.folder / "api.key")

    def save(self):
        draft = self.folder / "config.draft"
        draft.write_text("".join(f"{name} = {toml(section)}\n" for name, section in self.config.items()))
        return draft.replace(self.folder / "config.toml")

    def start(self, *arguments, env=None, before=None, constants=None, pooled=False):
        """Starts a command, by default the daemon. It is killed when the test ends.

        A `pooled` command may reuse a process, unless `env` or `before` could leave a trace there.
        TEST_NEW_PROCESSES=1 gives every command a new one.
        """
        self.save()
        kind = PooledProcess if pooled and not (env or before or os.environ.get("TEST_NEW_PROCESSES")) else Process
        process = kind(self.folder, arguments or ["run"], env, before, constants)
        self.processes.append(process)
        return process

    def run(self, *arguments, code=0, **options):
        done = self.start(*arguments, pooled=True, **options).wait()
        assert done.code == code, f"exit code {done.code}:\n{done.out}\n{done.err}"
        assert "\nTraceback" not in f"\n{done.err}", done.err
        return done

    def once(self, code=0, **options):
        return self.run("run", "--once", code=code, **options)

    def rows(self, query, params=()):
        """There are no rows until there is a mirror."""
        with contextlib.suppress(sqlite3.OperationalError, psycopg.ProgrammingError):
            return self.destination.rows(query, params)
        return self.destination.rows(query, params) if self.destination.exists() else []

    def mirror(self, stream=STREAM):
        return dict(self.rows("SELECT record_id, record FROM unchecked_memories WHERE stream = ?", [stream]))

    def state(self, stream=STREAM):
        """The state and the reason, from the view."""
        found = self.rows("SELECT state, reason FROM stream_status WHERE stream = ?", [stream])
        return found[0] if found else None

    def status(self, stream=STREAM):
        """The stream's entry in `status --json`."""
        streams = self.start("status", "--json", pooled=True).wait().json()["streams"]
        return next(it for it in streams if it["name"] == stream)

    def progress(self, stream=STREAM):
        """What the stream's writer has stored: its witness, its scan, its halt."""
        found = self.rows("SELECT progress FROM witness_streams WHERE name = ?", [stream])
        return json.loads(found[0][0]) if found else {}

    def witness(self, stream=STREAM):
        """The stored positions: applied, then horizon."""
        cursors = json.loads(self.progress(stream).get("witness") or "{}")
        return tuple(cursors[name]["sequence"] if cursors else None for name in ("applied", "horizon"))

    def until_state(self, state, reason=None, stream=STREAM, seconds=20):
        eventually(lambda: self.state(stream) == (state, reason), seconds)

    def until_in_step(self, stream=STREAM, source=None):
        """Until the mirror equals the source, and the server's checkpoint is at the tip."""
        source = source or self.source
        eventually(lambda: self.checkpoint(stream, source) == source.tip and self.mirror(stream) == source.visible())

    def checkpoint(self, stream=STREAM, source=None):
        found = (source or self.source).checkpoint(stream)
        return found and found["cursor"]["sequence"]

    def restore(self, backup, **options):
        """As a real restore does, it restarts the server."""
        self.qilbee.restore(backup, **options)
        self.server.drop_connections()

    def freeze_between_writes(self, process):
        """Nothing can take SQLite's own write lock from a process that is frozen inside a transaction."""
        with self.destination.between_writes() if self.destination.kind == "sqlite" else contextlib.nullcontext():
            process.signal(signal.SIGSTOP)

    def get(self, path, port=None):
        """Status and text from the daemon's port, or None while it is closed."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://127.0.0.1:{port or self.port}{path}", timeout=10) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return None

    def close(self):
        for process in self.processes:
            process.kill()
            print(process.err[-4000:], end="")  # shown when the test fails
        self.server.stop()
