"""TLS, proxies and URLs."""

import contextlib
import select
import socket
import socketserver
import ssl
import threading
from base64 import b64encode

import pytest
import trustme

from consumer.sandbox import Server
from tests.support import eventually


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@contextlib.contextmanager
def over_tls(world, authority, name="127.0.0.1"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(context)
    authority.cert_pem.write_to_path(world.folder / "ca.pem")
    world.source.write(20, "mixed")
    with Server(world.qilbee, ssl_context=context) as server:
        world.stream.update(url=server.url, ca_file="ca.pem")
        yield server


class Relay(socketserver.BaseRequestHandler):
    """Passes bytes to one port, less a text to strip. It notes all that clients send."""

    def handle(self):
        port, strip, sent = self.server.plan
        with socket.create_connection(("127.0.0.1", port)) as upstream, contextlib.suppress(OSError):
            while data := (ready := select.select([self.request, upstream], [], [])[0][0]).recv(65536):
                if ready is upstream:
                    self.request.sendall(data)
                    continue
                sent.append(data)
                if data.startswith(b"CONNECT "):
                    self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                else:
                    upstream.sendall(data.replace(strip.encode(), b"", 1))


@contextlib.contextmanager
def relay(port, strip=""):
    sent = []
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.plan, server.daemon_threads = (port, strip, sent), True
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}", sent
        server.shutdown()


def test_tls_with_a_private_authority(world, authority):
    with over_tls(world, authority):
        world.once()
    assert world.mirror() == world.source.visible()


@pytest.mark.parametrize("wrong", ["name", "authority", "no ca_file"])
def test_a_wrong_certificate_is_refused_before_the_key_is_sent(world, authority, wrong):
    with over_tls(world, authority, "other.example" if wrong == "name" else "127.0.0.1"):
        if wrong == "authority":
            trustme.CA().cert_pem.write_to_path(world.folder / "ca.pem")
        if wrong == "no ca_file":
            del world.stream["ca_file"]
        daemon = world.start()
        said = eventually(lambda: daemon.logs("retrying"))[0]["message"]
    assert "certificate" in said and "ca_file" in said
    assert world.qilbee.count() == 0


def test_the_deadline_also_ends_a_dripping_tls_answer(world, authority):
    with over_tls(world, authority):
        world.stream["timeout_seconds"] = 0.5
        world.faults.add("/diagnose", drip=0.1)
        assert "no answer in time" in world.start("run", "--once").wait(20).err


def test_an_explicit_proxy_tunnels_tls_and_its_password_stays_out_of_the_log(world, authority):
    with over_tls(world, authority) as server, relay(server.port) as (address, sent):
        world.stream["proxy"] = f"http://worker:hunter2@{address}"
        done = world.once()
    assert world.mirror() == world.source.visible()
    assert sent[0].startswith(f"CONNECT 127.0.0.1:{server.port} ".encode()) and b64encode(b"worker:hunter2") in sent[0]
    assert b"qdb1_" not in b"".join(sent) and "hunter2" not in done.err


def test_an_explicit_proxy_forwards_plain_http(world):
    world.source.create()
    with relay(world.server.port, strip=world.server.url) as (address, sent):
        world.stream["proxy"] = f"http://{address}"
        world.once()
    assert sent[0].startswith(f"GET {world.server.url}/api/v1/identity ".encode())


def test_the_environments_proxy_variables_play_no_part(world):
    world.source.create()
    with relay(world.server.port) as (address, sent):
        proxies = dict.fromkeys(["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "ALL_PROXY"], f"http://{address}")
        world.once(env=proxies | {"NO_PROXY": "fd00::/8", "no_proxy": "fd00::/8"})
    assert world.mirror() and not sent


@pytest.mark.parametrize("prefix", ["/qilbee", "/qilbee/"])
def test_a_url_may_have_a_path_prefix(world, prefix):
    world.source.create()
    with relay(world.server.port, strip="/qilbee") as (address, sent):
        world.stream["url"] = f"http://{address}{prefix}"
        world.once()
    assert world.mirror() and sent[0].startswith(b"GET /qilbee/api/v1/identity ")


def test_a_redirect_is_not_followed_with_the_key(world):
    with relay(world.server.port) as (address, sent):
        world.faults.add("/identity", status=307, headers={"Location": f"http://{address}/api/v1/identity"})
        assert "307" in world.once(code=4).err
    assert not sent
