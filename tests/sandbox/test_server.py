"""The socket, and faults with and without it."""

import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection, IncompleteRead

import pytest
import trustme

from consumer.sandbox import Server

from .support import BATCH, UNKNOWN_ID, batch_body, error, headers_for


def connect(server):
    return closing(HTTPConnection("127.0.0.1", server.port, timeout=5))


def get(connection, path="/health"):
    connection.request("GET", path)
    response = connection.getresponse()
    response.read()
    return response.status


def test_connections_last_until_dropped_and_a_restart_keeps_the_port(api):
    with Server(api.server) as server, connect(server) as connection:
        assert [get(connection), get(connection, "/nowhere"), server.connections_accepted] == [200, 404, 1]
        server.drop_connections()
        with pytest.raises(ConnectionError):
            get(connection)
        connection.close()
        server.stop()
        with pytest.raises(ConnectionRefusedError):
            get(connection)
        connection.close()
        server.start()
        assert get(connection) == 200


def test_tls(api):
    authority = trustme.CA()
    ours, theirs = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(ours)
    authority.configure_trust(theirs)
    with (
        Server(api.server, ssl_context=ours) as server,
        closing(HTTPSConnection("127.0.0.1", server.port, context=theirs)) as connection,
    ):
        assert (server.url[:6], get(connection)) == ("https:", 200)


def test_a_slot_is_held_for_as_long_as_a_read_takes(api):
    api.server.limits.read_seconds = 1

    def read(_):
        with connect(server) as connection:
            connection.connect()
            together.wait(10)
            connection.request("POST", BATCH, batch_body([UNKNOWN_ID]), headers_for(api.key))
            return connection.getresponse().status

    together = threading.Barrier(3)
    with Server(api.server) as server, ThreadPoolExecutor(3) as pool:
        started = time.monotonic()
        assert sorted(pool.map(read, range(3))) == [200, 200, 503]
        assert time.monotonic() - started >= 1
    assert (api.server.peak_batch_reads, api.batch([UNKNOWN_ID]).status) == (3, 200)


def test_faults_on_the_socket(api):
    with Server(api.server) as server:
        for fault, failure in [({"drop": "after"}, ConnectionError), ({"truncate": 5}, IncompleteRead)]:
            api.server.faults.add("/health", **fault)
            with connect(server) as connection, pytest.raises(failure):
                get(connection)
        api.server.faults.add(body="12345", drip=0.01, delay=0.02)
        with connect(server) as connection:
            started = time.monotonic()
            assert get(connection) == 200
            assert time.monotonic() - started >= 0.06


def test_faults_skip_and_run_out(api):
    api.server.faults.add("/changes", status=503, headers={"Retry-After": "2"}, skip=1, times=2)
    replies = [api.changes() for _ in range(4)]
    assert [reply.status for reply in replies] == [200, 503, 503, 200]
    assert (error(replies[1])[1], replies[1].headers["retry-after"]) == ("retrieval_busy", "2")
    assert api.server.count("/changes") == 4


@pytest.mark.parametrize(("when", "takes_effect"), [("before", False), ("after", True)])
def test_a_dropped_request_takes_effect_only_if_dropped_after(api, when, takes_effect):
    api.server.faults.add("/activate", drop=when)
    body = b'{"contract_version":2,"scope":{"project_id":"shop","agent_id":"clerk","visibility":"shared"}}'
    assert api.server.handle("POST", "/api/v2/memory/changes/activate", headers_for(api.key), body).dropped
    assert (api.partition.tip is not None) == takes_effect


def test_callbacks_surround_the_request_and_the_observer_sees_the_truth(api):
    seen = []
    api.server.observer = lambda method, target, body, reply: seen.append(reply.json()["page"]["complete"])
    backup = api.server.backup()
    api.server.faults.add(
        before=api.partition.create,
        after=lambda: api.server.restore(backup),
        rewrite=lambda answer: answer["page"].update(complete=False),
    )
    page = api.changes().json()["page"]
    assert (len(page["changes"]), page["complete"], seen, api.partition.tip) == (1, False, [True], None)
