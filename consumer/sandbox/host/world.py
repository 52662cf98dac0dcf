"""The stand-ins of one sandbox, with their servers."""

import json
from itertools import cycle

from ..qilbee import Qilbee
from ..qilbee.core import SUBJECT, TENANT
from ..qilbee.workload import Mix
from ..server import Server
from ..steamcall import SteamCall
from .directory import CONFIG
from .options import Options

HEAD = """\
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
        for agent in self.agents:
            partition = self.qilbee.partition(agent_id=agent)
            partition.write(self.options.records, self.mix)
            partition.prepare_scan()
        if "steamcall" in self.servers:
            self.steamcall.write(self.options.records)

    def write_steadily_to(self, agents: list[str]) -> None:
        self._next_partition = cycle([self.qilbee.partition(agent_id=agent) for agent in agents])

    def write_one(self) -> None:
        """One event for each source; QilbeeDB's streams take turns."""
        if partition := next(self._next_partition, None):
            partition.write(1, self.mix)
        if "steamcall" in self.servers:
            self.steamcall.write(1)

    def files(self) -> dict[str, str]:
        """The key files and, last, the config."""
        files, config = {}, HEAD.format(listen=json.dumps(self.options.ops_listen, ensure_ascii=False))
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
