"""A real Prometheus and Alertmanager on loopback, with the shipped configs and rules."""

import contextlib
import json
import shutil
import subprocess
from urllib.parse import urlencode

import yaml

from consumer.net.listener import Listener, Outgoing
from tests.deploy.support import DEPLOY, replaced
from tests.support import eventually, free_port, tool

SHIPPED = DEPLOY / "prometheus"


class Monitoring(contextlib.ExitStack):
    """`pages` and `tickets` hold what Alertmanager's two receivers were sent."""

    def __init__(self, world):
        super().__init__()
        self._world, self._folder = world, world.folder / "monitoring"
        self._port, self._alertmanager_port = free_port(), free_port()
        self.pages, self.tickets = [], []
        shutil.copytree(SHIPPED, self._folder)

    def start_prometheus(self, scrape_interval="15s"):
        moves = {":9093": f":{self._alertmanager_port}", ":9464": f":{self._world.port}", "15s": scrape_interval}
        self._start("prometheus", "prometheus.yml", moves, self._port, "--storage.tsdb.path=series")

    def start_alertmanager(self):
        port = free_port()
        receiver = Listener(f"127.0.0.1:{port}", self._receive, what="the pager", body_bytes_max=2**20)
        self.enter_context(contextlib.closing(receiver)).start()
        moves = {f"https://{name}.example/alerts": f"http://127.0.0.1:{port}/{name}" for name in ("pager", "tickets")}
        moves["group_interval: 5m"] = "group_interval: 15s"  # how soon it tells of a resolution
        options = ("--cluster.listen-address=", "--storage.path=alerts")
        self._start("prometheus-alertmanager", "alertmanager.yml", moves, self._alertmanager_port, *options)

    def query(self, expression):
        status, text = self._world.get(f"/api/v1/query?{urlencode({'query': expression})}", self._port)
        assert status == 200, f"{expression}: {text}"
        return json.loads(text)["data"]["result"]

    def _start(self, program, config, moves, port, *options):
        (self._folder / config).write_text(replaced((SHIPPED / config).read_text(), moves))
        command = [tool(program, program), f"--config.file={config}", f"--web.listen-address=127.0.0.1:{port}"]
        process = self.enter_context(subprocess.Popen([*command, *options, "--log.level=warn"], cwd=self._folder))
        self.callback(process.kill)
        eventually(lambda: (self._world.get("/-/ready", port) or [None])[0] == 200, 60)

    def _receive(self, request):
        (self.pages if request.path == "/pager" else self.tickets).append(json.loads(request.body))
        return Outgoing(200)


def alert_rules():
    groups = yaml.safe_load((SHIPPED / "rules.yml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"] if "alert" in rule]
