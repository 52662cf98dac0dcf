"""Extra headers and client certificates, for a source and for a webhook."""

import contextlib
import signal
import ssl

import pytest
import trustme

from consumer.config import load
from consumer.sandbox import Reply, Server
from tests.effects.support import SECRET, Hook
from tests.engine.support import following, until_idle
from tests.support import eventually

TOKEN = "Token s3cr3t"


def watch_headers(service):
    seen, handle = [], service.handle_holding

    def watched(held, method, target, headers, body):
        seen.append(headers)
        return handle(held, method, target, headers, body)

    service.handle_holding = watched
    return seen


def with_headers(world, settings, secret="X-Token"):
    (world.folder / "token").write_text(TOKEN + "\n")
    settings.update(headers={"X-Client": "mirror"}, header_files={secret: "token"})


class Receiver:
    def __init__(self):
        self.bodies = []

    def handle_holding(self, held, method, target, headers, body):
        self.bodies.append(body)
        return Reply(200, {"content-encoding": "br"}, b"never read")


@contextlib.contextmanager
def gateway(world, service):
    """Yields the settings that reach it, and the authority whose clients it admits."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path(world.folder / "ca.pem")
    issue(world, authority)
    with Server(service, ssl_context=context) as server:
        files = {"ca_file": "ca.pem", "client_cert_file": "client.pem", "client_key_file": "client.key"}
        yield {"url": server.url, **files}, authority


def issue(world, authority):
    leaf = authority.issue_cert("worker.example")
    leaf.cert_chain_pems[0].write_to_path(world.folder / "client.pem")
    leaf.private_key_pem.write_to_path(world.folder / "client.key")


def test_headers_reach_only_their_own_server_and_are_read_again_on_sighup(world):
    seen = watch_headers(world.qilbee)
    with contextlib.closing(Hook(world)) as hook:
        with_headers(world, world.stream)
        hook.settings["header_files"] = {"Authorization": "token"}
        world.source.create()
        daemon = following(world)
        eventually(hook.puts)
        assert {(headers["x-client"], headers["x-token"]) for headers in seen} == {("mirror", TOKEN)}
        assert set(hook.header("authorization")) == {TOKEN} and set(hook.header("x-client")) == {None}
        (world.folder / "token").write_text("Token n3w")
        daemon.signal(signal.SIGHUP)
        eventually(lambda: seen[-1]["x-token"] == "Token n3w")
        world.source.create()
        eventually(lambda: hook.header("authorization")[-1] == "Token n3w")
    shown = daemon.err + world.start("doctor").wait().out + repr(load(world.save()).stream("cache").endpoint())
    assert "s3cr3t" not in shown and "n3w" not in shown


def test_a_renewed_client_certificate_is_used_after_sighup(world):
    world.source.write(20, "mixed")
    with gateway(world, world.qilbee) as (settings, authority):
        world.stream.update(settings)
        issue(world, trustme.CA())
        daemon = world.start()
        world.until_state("retrying")
        assert world.qilbee.count() == 0
        issue(world, authority)
        daemon.signal(signal.SIGHUP)
        until_idle(world)


def test_a_webhook_presents_its_certificate(world):
    record, receiver = world.source.create(), Receiver()
    (world.folder / "secret").write_text(SECRET)
    with gateway(world, receiver) as (settings, _):
        world.config["webhooks"] = {"indexer": settings | {"secret_file": "secret"}}
        world.once()
    assert record.encode() in b"".join(receiver.bodies)


def test_init_passes_a_gateway_and_writes_its_settings_without_the_secret(world):
    seen, key = watch_headers(world.qilbee), world.source.create()
    (world.folder / "token").write_text(TOKEN)
    with gateway(world, world.qilbee) as (settings, _):
        url = settings.pop("url")
        options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        options += ["--header", "X-Client=a=b", "--header-file", "X-Token=token", "--key-file", "api.key"]
        world.run("init", url, *options, "--project", "shop", "--agent", "clerk", "--config", "new.toml")
        world.run("run", "--once", "--config", "new.toml")
    assert world.rows("SELECT record_id FROM memories") == [(key,)]
    assert {(headers["x-client"], headers["x-token"]) for headers in seen} == {("a=b", TOKEN)}
    assert "s3cr3t" not in (world.folder / "new.toml").read_text()
    assert "s3cr3t" not in world.run("init", url, "--header", TOKEN, "--key-file=api.key", "--config=x", code=2).err


HTTPS = {"url": "https://127.0.0.1:1"}
MISTAKES = {
    "our key": ({"headers": {"authorization": TOKEN}}, "the worker sets itself"),
    "our framing": ({"header_files": {"Content-Length": "token"}}, "the worker sets itself"),
    "twice": ({"headers": {"x-a": TOKEN}, "header_files": {"X-A": "token"}}, "twice"),
    "a whole line as a name": ({"headers": {f"X-A: {TOKEN}": ""}}, "whose name"),
    "a second line": ({"headers": {"X-A": f"{TOKEN}\r\nHost: b"}}, "one line"),
    "a second line in a file": ({"header_files": {"X-A": "token"}}, "one line"),
    "a value as a path": ({"header_files": {"X-A": TOKEN}}, "Cannot find the file for the header X-A"),
    "a key alone": (HTTPS | {"client_key_file": "token"}, "Add client_cert_file"),
    "a certificate over http": ({"client_cert_file": "token"}, "https"),
    "not a certificate": (HTTPS | {"client_cert_file": "token"}, "must be PEM"),
}


@pytest.mark.parametrize("kind", MISTAKES)
def test_a_mistake_is_named_and_no_value_is_shown(world, kind):
    (world.folder / "token").write_text(f"{TOKEN}\nHost: b")
    settings, said = MISTAKES[kind]
    world.stream.update(settings)
    err = world.once(code=2).err
    assert said in err and "s3cr3t" not in err and world.qilbee.count() == 0


def test_a_webhooks_signature_cannot_be_replaced(world):
    hook = {"url": "http://127.0.0.1:1", "secret_file": "secret", "headers": {"Webhook-Signature": "v1,a"}}
    world.config["webhooks"] = {"indexer": hook}
    assert "the worker sets itself" in world.once(code=2).err
