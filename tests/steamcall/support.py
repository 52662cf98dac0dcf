"""A world whose one stream follows the stand-in SteamCall."""

import contextlib
import http.client
import json

from consumer.sandbox import Server, SteamCall
from tests.effects.support import COUNTING, use_handler
from tests.support import eventually, free_port
from tests.support.world import STREAM, World


class SteamWorld(World):
    def __init__(self, folder, destination):
        super().__init__(folder, destination)
        self.server.stop()
        self.steam = self.source = SteamCall()
        self.faults, self.server = self.steam.faults, Server(self.steam, port=free_port()).start()
        self.requests = []
        self.steam.observer = lambda method, target, body, reply: self.requests.append((method, target))
        self.use_key(self.steam.key)
        self.stream = self.config["streams"][STREAM] = {
            "source": "steamcall",
            "url": self.server.url,
            "api_key_file": "api.key",
            "project_id": self.steam.project_id,
            "poll_seconds": 0.05,
        }

    def held(self):
        rows = self.rows("SELECT refresh_id, state, outcome, history_available FROM unchecked_refreshes")
        return {key: (state, outcome, bool(available)) for key, state, outcome, available in rows}

    def served(self):
        return {key: (r["state"], r["outcome"], r["history_available"]) for key, r in self.steam.refreshes().items()}

    def cursor(self):
        return json.loads(self.progress().get("witness") or "{}").get("cursor")

    def gaps(self):
        return sorted(kind for (kind,) in self.rows("SELECT kind FROM coverage_gaps"))

    def until_in_step(self):
        eventually(lambda: self.cursor() == self.steam.cursor() and self.held() == self.served())

    def follow(self):
        """Starts the daemon, and waits until it has loaded and is listening or polling."""
        checks = 1 if self.progress().get("loaded") else 2  # each check of the cursor opens a stream too
        opened, daemon = self.steam.count("/stream") + checks, self.start()
        if self.stream.get("follow") != "replay":
            eventually(lambda: self.steam.count("/stream") > opened and self.steam.streams)
        eventually(lambda: self.progress().get("loaded"))
        return daemon

    def reconcile(self, evidence="INC-1", **options):
        return self.run("reconcile", STREAM, "--apply", "--evidence", evidence, "--json", **options)

    def count_events(self):
        use_handler(self, COUNTING)

    def counted(self):
        return dict(self.rows("SELECT event_id, times FROM counted"))

    def receive_webhooks(self):
        self.config["receiver"] = {"listen": f"127.0.0.1:{free_port()}"}
        self.stream["webhook_keys_file"] = "webhook.keys"
        self.save_signing_keys()

    def save_signing_keys(self):
        lines = [f"{key_id} {secret}\n" for key_id, secret in self.steam.signing_keys.items()]
        (self.folder / "webhook.keys").write_text("".join(lines))

    def post(self, headers, body, path=f"/steamcall/{STREAM}", method="POST"):
        """The receiver's status, or None while its port is closed."""
        connection = http.client.HTTPConnection(self.config["receiver"]["listen"], timeout=20)
        with contextlib.closing(connection), contextlib.suppress(ConnectionError):
            connection.request(method, path, body, headers)
            return connection.getresponse().status

    def deliver(self, event=None):
        return eventually(lambda: self.post(*self.steam.webhook(event)))
