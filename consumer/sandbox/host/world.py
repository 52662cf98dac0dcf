"""Builds one sandbox: its options, the directory with its config and keys, and its stand-in servers."""

import json
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from itertools import cycle
from pathlib import Path
from typing import Literal

import msgspec

from ..qilbee import SUBJECT, TENANT, Qilbee
from ..qilbee.partition import Mix
from ..server import Server
from ..steamcall import SteamCall

Source = Literal["qilbeedb", "steamcall"]


@dataclass(frozen=True)
class Options:
    directory: Path
    port: int = 0  # a second source takes the next one; 0 picks free ones
    records: int = 0  # events written to each stream before the start
    mix: Mix = "all"
    rate: float = 0.0
    latency_ms: float = 0.0
    seed: int = 0
    streams: int = 1
    source: Source | Literal["both"] = "qilbeedb"
    ops_listen: str = "127.0.0.1:9464"

    @property
    def sources(self) -> tuple[Source, ...]:
        return ("qilbeedb", "steamcall") if self.source == "both" else (self.source,)

    @property
    def agents(self) -> dict[str, str]:
        """Returns the agent of each QilbeeDB stream, by the stream's name."""
        suffixes = ["", *(f"-{number}" for number in range(2, self.streams + 1))]
        return {f"search-cache{suffix}": f"clerk{suffix}" for suffix in suffixes}


CONFIG = "config.toml"
MANIFEST = ".sandbox.json"


class SandboxError(Exception):
    """An error whose message gives the cause and the next step."""


class Manifest(msgspec.Struct):
    """Records which files the sandbox wrote, and how to reach it while it runs."""

    digests: dict[str, str] = msgspec.field(default_factory=dict)  # of the files that we wrote, by name
    port: int | None = None  # of the control routes, while a sandbox runs
    token: str = ""


class Directory:
    """Writes a sandbox's files, and never overwrites a file that someone else wrote or edited."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def manifest(self) -> Manifest:
        try:
            return msgspec.json.decode((self.path / MANIFEST).read_bytes(), type=Manifest)
        except (OSError, msgspec.DecodeError):
            return Manifest()

    def files_to_write(self, files: dict[str, str]) -> dict[str, str]:
        """Returns `files`, without the config if the user has edited it. Raises if any other file is not ours."""
        digests = self.manifest().digests
        with self._translating_errors():
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
            changed = [
                name
                for name, text in files.items()
                if (self.path / name).exists()
                and digest((self.path / name).read_bytes()) not in (digests.get(name), digest(text.encode()))
            ]
        for name in changed:
            if name != CONFIG or name not in digests:
                raise SandboxError(
                    f"{self.path / name} was not written by the sandbox, which will not overwrite it. "
                    "Move it away, or choose another directory with --dir."
                )
        return {name: text for name, text in files.items() if name not in changed}

    def publish(self, files: dict[str, str], port: int, token: str) -> None:
        """Writes the manifest and then the files in order, so that a script can wait for the last file."""
        digests = self.manifest().digests | {name: digest(text.encode()) for name, text in files.items()}
        self._write(MANIFEST, msgspec.json.encode(Manifest(digests, port, token)))
        for name, text in files.items():
            self._write(name, text.encode())

    def mark_stopped(self) -> None:
        """Removes the port and the token from the manifest."""
        if (self.path / MANIFEST).exists():
            self._write(MANIFEST, msgspec.json.encode(Manifest(self.manifest().digests)))

    def _write(self, name: str, content: bytes) -> None:
        with self._translating_errors():
            # A temporary file has mode 600 from its first moment.
            with tempfile.NamedTemporaryFile(dir=self.path, delete=False) as file:
                file.write(content)
            os.replace(file.name, self.path / name)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
            raise SandboxError(f"Cannot write to {self.path}: {cause}. Choose another directory with --dir.") from None


def digest(content: bytes) -> str:
    return sha256(content).hexdigest()


SHORTEST_PAUSE_SECONDS = 0.001


class Pacer:
    """Calls an action at a steady rate, on a thread of its own."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def set_rate(self, per_second: float) -> None:
        """Changes the rate. After it returns from setting a rate of 0, the action does not run again."""
        if self._thread:
            self._stop.set()
            self._thread.join()
            self._stop.clear()
            self._thread = None
        if per_second:
            self._thread = threading.Thread(target=self._run, args=(1 / per_second,), daemon=True)
            self._thread.start()

    def _run(self, interval: float) -> None:
        due = time.monotonic() + interval
        while not self._stop.wait(min(max(due - time.monotonic(), SHORTEST_PAUSE_SECONDS), 60)):
            while due <= time.monotonic() and not self._stop.is_set():
                self._action()
                due += interval


CONFIG_HEAD = """\
# Written by `consumer sandbox`, and again at each start until you edit it.

[destination]
url = "mirror.db"

[ops]
listen = {listen}
"""
QILBEE_STREAM = """
[streams.{name}]
source = "qilbeedb"
url = "{url}"
api_key_file = "api.key"
tenant_id = "{tenant}"
subject_id = "{subject}"
scope = {{ project_id = "shop", agent_id = "{agent}", visibility = "shared" }}
"""
STEAMCALL_STREAM = """
[streams.inventory]
source = "steamcall"
url = "{url}"
api_key_file = "steamcall.key"
project_id = "{project_id}"
"""


class World:
    """Holds the stand-ins of one sandbox, and the servers that serve them."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.qilbee = Qilbee(seed=options.seed)
        self.admin_key = self.qilbee.issue_admin_key()
        self.steamcall = SteamCall(seed=options.seed)
        self.servers = {
            source: Server(
                self.qilbee if source == "qilbeedb" else self.steamcall,
                latency=options.latency_ms / 1000,
                port=options.port and options.port + index,
            )
            for index, source in enumerate(options.sources)
        }
        self.agents = list(options.agents.values()) if "qilbeedb" in self.servers else []
        self.mix: Mix = options.mix
        self.write_steadily_to(self.agents)

    def fill(self) -> None:
        """Writes the events that each stream has at the start."""
        for agent in self.agents:
            partition = self.qilbee.partition(agent_id=agent)
            partition.write(self.options.records, self.mix)
            partition.prepare_scan()
        if "steamcall" in self.servers:
            self.steamcall.write(self.options.records)

    def write_steadily_to(self, agents: list[str]) -> None:
        self._next_partition = cycle([self.qilbee.partition(agent_id=agent) for agent in agents])

    def write_one(self) -> None:
        """Writes one event to each source. QilbeeDB's streams get theirs in rotation."""
        if partition := next(self._next_partition, None):
            partition.write(1, self.mix)
        if "steamcall" in self.servers:
            self.steamcall.write(1)

    def files(self) -> dict[str, str]:
        """Returns the text of each key file and, last, of the config, by file name."""
        files, config = {}, CONFIG_HEAD.format(listen=json.dumps(self.options.ops_listen, ensure_ascii=False))
        if server := self.servers.get("qilbeedb"):
            files["api.key"] = self.qilbee.key + "\n"
            files["writer.key"] = self.qilbee.writer_key + "\n"
            files["admin.key"] = self.admin_key + "\n"
            for name, agent in self.options.agents.items():
                config += QILBEE_STREAM.format(name=name, url=server.url, tenant=TENANT, subject=SUBJECT, agent=agent)
        if server := self.servers.get("steamcall"):
            files["steamcall.key"] = self.steamcall.key + "\n"
            config += STEAMCALL_STREAM.format(url=server.url, project_id=self.steamcall.project_id)
        return files | {CONFIG: config}
