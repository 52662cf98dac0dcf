"""A destination as an outside client sees it: a SQLite file, or a schema in a real PostgreSQL."""

import contextlib
import glob
import os
import shutil
import sqlite3
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg

from consumer.store import open_database
from tests.support import free_port, tool

PASSWORD = "hunter2-pg-secret"


class SqliteFile:
    kind = "sqlite"

    def __init__(self, folder):
        self.path = folder / "mirror.db"
        self.url = str(self.path)
        self.settings = {"url": "mirror.db"}

    def rows(self, query, params=()):
        with contextlib.closing(sqlite3.connect(f"file:{self.path}?mode=rw", timeout=30, uri=True)) as db, db:
            return db.execute(query, params).fetchall()

    def exists(self):
        return self.path.exists() and bool(self.rows("SELECT 1 FROM sqlite_master WHERE name = 'memories'"))

    @contextlib.contextmanager
    def write_lock(self):
        with contextlib.closing(sqlite3.connect(self.path, timeout=30)) as db:
            db.execute("BEGIN IMMEDIATE")
            yield

    @contextlib.contextmanager
    def between_writes(self):
        """Holds the turn to write as another worker would, so that no worker holds a lock while it waits."""
        with contextlib.closing(open_database(self.url, "write")) as database, database.write():
            yield

    def backup(self):
        copy = sqlite3.connect(":memory:")
        with contextlib.closing(sqlite3.connect(self.path)) as db:
            db.backup(copy)
        return copy

    def restore(self, backup):
        with contextlib.closing(sqlite3.connect(self.path)) as db:
            backup.backup(db)

    def lose(self):
        for path in self.path.parent.glob("mirror.db*"):
            path.unlink()


class Cluster:
    """A PostgreSQL server of our own on loopback. It refuses to run as root, so root runs it as nobody."""

    def __init__(self, primary=None, *, fsync=True):
        """With a `primary`, it is a read-only copy of that server as it is now."""
        self.bin = Path(tool("initdb", "postgresql", ":".join(glob.glob("/usr/lib/postgresql/*/bin")))).resolve().parent
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="witness-pg-")), free_port()
        self._fsync = fsync
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self.folder, self._user)
        if primary:
            self._run("pg_basebackup", "-h", primary.folder, "-p", str(primary.port), "-U", "admin", "-Nc", "fast")
            (self.folder / "data" / "standby.signal").touch()
            self.start()
        else:
            self._run("initdb", "-U", "admin", "-E", "UTF8", "--no-locale", "--no-sync", "--auth-local=trust",
                      "--auth-host=scram-sha-256")  # fmt: skip
            self.start()
            self.admin(f"CREATE ROLE worker LOGIN PASSWORD '{PASSWORD}'")
        self.url = f"postgresql://worker:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def start(self):
        options = f"-p {self.port} -k {self.folder} -c listen_addresses=127.0.0.1 -c fsync={self._fsync}"
        self._run("pg_ctl", "-w", "-l", self.folder / "log", "-o", options, "start")

    def stop(self, mode="fast"):
        self._run("pg_ctl", "-w", "-m", mode, "stop")

    @contextlib.contextmanager
    def down(self, mode="fast"):
        self.stop(mode)
        try:
            yield
        finally:
            self.start()

    def promote(self):
        self._run("pg_ctl", "-w", "promote")

    def close(self):
        self.stop("immediate")
        shutil.rmtree(self.folder)

    def admin(self, statement):
        with psycopg.connect(host=str(self.folder), port=self.port, user="admin", dbname="postgres") as db:
            db.autocommit = True
            cursor = db.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def _run(self, program, *arguments):
        command = [self.bin / program, "-D", self.folder / "data", *arguments]
        subprocess.run(command, user=self._user, cwd=self.folder, check=True, capture_output=True)


class PostgresSchema:
    kind = "postgres"

    def __init__(self, cluster):
        self.cluster, self.url, self.schema = cluster, cluster.url, f"mirror_{uuid.uuid4().hex[:12]}"
        self.settings = {"url": self.url, "schema": self.schema}
        self._db = None
        self.lose()

    def rows(self, query, params=()):
        with contextlib.suppress(psycopg.OperationalError):  # the server may have restarted
            self._db and self._db.execute("")
        if not self._db or self._db.closed:
            self._db = psycopg.connect(self.url, autocommit=True, options=f"-c search_path={self.schema}")
        cursor = self._db.execute(query.replace("%", "%%").replace("?", "%s"), params)
        return cursor.fetchall() if cursor.description else []

    def exists(self):
        return self.rows("SELECT to_regclass('memories') IS NOT NULL")[0][0]

    def backup(self):
        dump = [self.cluster.bin / "pg_dump", "--clean", "--if-exists", "-n", self.schema, self.url]
        return subprocess.run(dump, check=True, capture_output=True).stdout

    def restore(self, backup):
        self.lose()
        load = [self.cluster.bin / "psql", "-q", "-h", self.cluster.folder, "-p", str(self.cluster.port), "-U", "admin"]
        subprocess.run([*load, "postgres"], input=backup, check=True, capture_output=True)

    def lose(self):
        self.cluster.admin(
            f"DROP SCHEMA IF EXISTS {self.schema} CASCADE; CREATE SCHEMA {self.schema} AUTHORIZATION worker"
        )

    def close(self):
        if self._db:
            self._db.close()
