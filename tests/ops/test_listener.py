"""No peer can hold up another, or make the listener keep more than its limits."""

import contextlib
import select
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from consumer.errors import Misconfigured
from consumer.net import listener
from consumer.net.listener import HEAD_BYTES_MAX, Listener, Outgoing
from tests.ops.support import connect, exchange, rest_of
from tests.support import free_port

GET = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"
POST = b"POST / HTTP/1.1\r\nHost: x\r\n"


def echo(request):
    return Outgoing(200, f"{request.method} {request.path} ".encode() + request.body)


@contextlib.contextmanager
def serving(answer=echo, port=None):
    port = port or free_port()
    with contextlib.closing(Listener(f"127.0.0.1:{port}", answer, what="ops.listen", body_bytes_max=5)) as server:
        server.start()
        yield port


def head_of(size):
    return GET[:-2] + b"X: ".ljust(size - len(GET) - 2, b"a") + b"\r\n\r\n"


@pytest.mark.parametrize(
    ("sent", "status", "ending"),
    [
        (b"GET /a?b=c HTTP/1.0\r\n\r\n", 200, b"GET /a "),
        (b"HEAD / HTTP/1.1\r\nHost: x\r\n\r\n", 200, b"Content-Length: 7\r\n\r\n"),
        (POST + b"Content-Length: 5\r\n\r\nhello", 200, b"POST / hello"),
        (POST + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n", 200, b"POST / hello"),
        (head_of(HEAD_BYTES_MAX), 200, b"GET / "),
        (head_of(HEAD_BYTES_MAX + 1), 431, b"over 32,768 bytes.\n"),
        (b"GET /" + b"a" * 1_000_000, 431, b"over 32,768 bytes.\n"),
        (POST + b"Content-Length: 99999999999\r\n\r\n", 413, b"over 5 bytes.\n"),
        (POST + b"Transfer-Encoding: chunked\r\n\r\n6\r\nhello!\r\n", 413, b"over 5 bytes.\n"),
        (POST + b"Content-Length: -1\r\n\r\n", 400, b"request.\n"),
        (POST + b"Content-Length: " + b"9" * 5000 + b"\r\n\r\n", 400, b"request.\n"),
        (b"\x16\x03\x01\x02\x00\x01", 400, b"request.\n"),
    ],
    ids=range(12),
)
def test_a_request_is_answered_or_refused_with_the_cause(sent, status, ending):
    with serving() as port:
        answer = exchange(port, sent)
    assert answer.startswith(b"HTTP/1.1 %d " % status)
    assert answer.endswith(ending)


def test_a_peer_that_waits_for_leave_to_send_its_body_gets_it():
    with serving() as port:
        peer = connect(port)
        peer.sendall(POST + b"Expect: 100-continue\r\nContent-Length: 2\r\n\r\n")
        assert peer.recv(100).startswith(b"HTTP/1.1 100")
        peer.sendall(b"hi")
        assert rest_of(peer).endswith(b"POST / hi")


def test_a_peer_that_sends_a_byte_now_and_then_meets_the_deadline(monkeypatch):
    monkeypatch.setattr(listener, "PEER_SECONDS", 0.3)
    with serving() as port:
        peer, bytes_left = connect(port), 400
        while bytes_left and not select.select([peer], [], [], 0.05)[0]:
            bytes_left -= peer.send(b"G")
        assert bytes_left
        assert peer.recv(100).startswith(b"HTTP/1.1 408")
        peer.close()


def test_stalled_peers_make_room_for_a_probe(monkeypatch):
    monkeypatch.setattr(listener, "CONNECTIONS_MAX", 20)
    monkeypatch.setattr(listener, "PEER_SECONDS", 100)
    with serving() as port, contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(connect(port)) for _ in range(30)]
        assert exchange(port, GET).endswith(b"GET / ")
        assert stalled[0].recv(1) == b""
        stalled[-1].sendall(GET)
        assert rest_of(stalled[-1]).endswith(b"GET / ")


def test_a_reader_that_never_takes_its_answer_holds_up_nobody(monkeypatch):
    monkeypatch.setattr(listener, "PEER_SECONDS", 100)
    with serving(lambda request: Outgoing(200, bytes(16_000_000 if request.path == "/big" else 1))) as port:  # noqa: SIM117
        with connect(port) as stalled:
            stalled.sendall(GET.replace(b"/ ", b"/big "))
            assert stalled.recv(1)
            assert exchange(port, GET).startswith(b"HTTP/1.1 200")


def test_a_hundred_requests_are_served_side_by_side():
    everyone = threading.Barrier(100, timeout=15)
    with serving(lambda request: Outgoing(200, b"%d" % everyone.wait())) as port, ThreadPoolExecutor(100) as pool:
        answers = list(pool.map(exchange, [port] * 100, [GET] * 100))
    assert sorted(int(answer.rpartition(b"\n")[2]) for answer in answers) == list(range(100))


def test_an_answer_that_fails_is_a_500_that_tells_the_peer_nothing():
    with serving(lambda request: {}["hunter2"]) as port:
        answer = exchange(port, GET)
    assert answer.startswith(b"HTTP/1.1 500")
    assert b"hunter2" not in answer


def test_a_port_is_refused_while_in_use_and_free_once_closed():
    with serving() as port, pytest.raises(Misconfigured, match=r"\(ops.listen\): Address already in use"):
        exchange(port, GET)
        Listener(f"127.0.0.1:{port}", echo, what="ops.listen")
    with serving(port=port):
        assert exchange(port, GET).startswith(b"HTTP/1.1 200")
