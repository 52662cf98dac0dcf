"""The metrics, the probes and /status, from a real daemon."""

import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from consumer.config.settings import Ops
from consumer.net.listener import Outgoing
from consumer.ops.metrics import HELP, stream_figures
from consumer.ops.monitor import Cached
from consumer.ops.status import status_of
from consumer.store.streams import Progress, Report
from tests.ops.support import exchange, figure, following, hanging_handler, lose_history, scrape, statuses
from tests.support import eventually, free_port, tool


@pytest.mark.both
def test_the_figures_are_those_of_the_mirror(world):
    following(world)
    world.source.write(7, "creates")
    eventually(lambda: figure(world, "consumer_changes_applied_total", stream="cache") == 7)
    eventually(lambda: figure(world, "consumer_pending_positions", stream="cache") == 0)
    assert figure(world, "consumer_records", stream="cache") == 27
    assert figure(world, "consumer_stream_info", source="qilbeedb", server=world.server.url) == 1
    assert figure(world, "consumer_request_duration_seconds_count", route="diagnose") > 0
    assert figure(world, "consumer_last_verified_timestamp_seconds") == pytest.approx(time.time(), abs=30)
    assert eventually(lambda: figure(world, "consumer_commits_total"))
    assert eventually(lambda: figure(world, "consumer_database_size_bytes"))
    assert (figure(world, "consumer_wal_size_bytes") is None) == (world.destination.kind == "postgres")
    assert figure(world, "consumer_halted") is None
    assert [(it["name"], it["state"], it["records"]) for it in statuses(world)] == [("cache", "following", 27)]


def test_a_halt_shows_from_the_first_scrape_after_a_restart_with_no_backlog_and_passing_probes(world):
    daemon = following(world)
    lose_history(world)
    assert daemon.stop().code == 0
    world.start()
    first = {(it.name, it.labels.get("reason")): it.value for it in eventually(lambda: scrape(world))}
    assert first["consumer_halted", "history_incompatible"] == 1
    assert not {"consumer_pending_positions", "consumer_lag_seconds"} & {name for name, _ in first}
    assert world.get("/livez") == world.get("/readyz") == (200, "ok\n")
    eventually(lambda: statuses(world) == world.run("status", "--json", code=3).json()["streams"])


def test_out_of_touch_the_backlog_is_absent_and_the_errors_are_counted(world):
    following(world)
    world.faults.add("", status=503, times=None)
    eventually(lambda: figure(world, "consumer_state", state="retrying"))
    assert figure(world, "consumer_pending_positions") is None
    errors = [it for it in scrape(world) if it.name == "consumer_request_errors_total"]
    assert any(it.value >= 1 and (it.labels["server"], it.labels["code"]) == (world.server.url, "503") for it in errors)
    assert world.get("/livez")[0] == 200


@pytest.mark.postgres
def test_a_standby_is_ready_shows_no_backlog_and_repeats_the_writer_s_verification_and_halt(world):
    following(world)
    port, started = free_port(), time.time()
    world.start(env={"CONSUMER_OPS__LISTEN": f"127.0.0.1:{port}"})
    eventually(lambda: figure(world, "consumer_state", port, state="standby"))
    assert world.get("/readyz", port)[0] == 200
    assert figure(world, "consumer_pending_positions", port) is None
    lose_history(world)
    eventually(lambda: figure(world, "consumer_halted", port, reason="history_incompatible"))
    assert figure(world, "consumer_last_verified_timestamp_seconds", port) > started


def test_a_scrape_does_not_wait_for_the_write_lock(world):
    following(world)
    with world.destination.write_lock():
        world.source.write(5, "creates")
        eventually(lambda: figure(world, "consumer_pending_positions") == 5)
        assert figure(world, "consumer_records") == 20


def test_without_its_destination_the_worker_is_alive_but_not_ready(world):
    world.config["destination"] = {"url": f"postgresql://worker:hunter2@127.0.0.1:{free_port()}/mirror"}
    daemon = world.start()
    assert eventually(lambda: world.get("/livez"))[0] == 200
    assert world.get("/readyz")[0] == 503
    assert figure(world, "consumer_ready") == 0
    html = world.get("/")[1]
    assert "Cannot reach the destination" in html
    assert "Connection refused" in html
    assert "hunter2" not in html
    assert daemon.stop().code == 0


def test_a_handler_that_hangs_fails_the_liveness_probe_until_it_returns(world):
    hang = hanging_handler(world)
    following(world)
    hang.touch()
    world.source.write(1, "creates")
    eventually(lambda: world.get("/livez") == (503, "A worker is stuck.\n"))
    hang.unlink()
    eventually(lambda: world.get("/livez")[0] == 200)


def test_a_refused_reload_is_counted(world):
    daemon = following(world)
    assert figure(world, "consumer_reload_failures_total") == 0
    (world.folder / "config.toml").write_text("[oops")
    daemon.signal(signal.SIGHUP)
    eventually(lambda: figure(world, "consumer_reload_failures_total") == 1)


def test_the_port_is_read_only_knows_its_paths_and_shows_no_secret_or_record(world):
    following(world)
    assert Ops().listen.startswith("127.0.0.1:")
    assert world.get("/healthz")[0] == 404
    assert exchange(world.port, b"POST /metrics HTTP/1.0\r\n\r\n").startswith(b"HTTP/1.1 405")
    assert exchange(world.port, b"POST / HTTP/1.0\r\nContent-Length: 1\r\n\r\nx").startswith(b"HTTP/1.1 413")
    shown = "".join(world.get(path)[1] for path in ("/", "/status", "/metrics"))
    assert not [private for private in (world.qilbee.key, *world.mirror()) if private in shown]


def status_for(world, host, path="/status"):
    return int(exchange(world.port, f"GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode()).split()[1])


def test_the_loopback_port_refuses_a_foreign_host(world):
    following(world)
    for host in ("localhost", "LocalHost:8080", f"127.0.0.1:{world.port}", "[::1]", "[::1]:9464"):
        assert status_for(world, host) == 200
    for host in (f"rebound.example:{world.port}", "localhost.example", "127.0.0.1.example", "localhost:1@example", ""):
        assert {status_for(world, host, path) for path in ("/", "/status", "/metrics")} == {403}


def test_a_port_opened_on_purpose_answers_to_any_name(world):
    world.config["ops"]["listen"] = f"0.0.0.0:{world.port}"
    following(world)
    assert {status_for(world, "worker.example:9464", path) for path in ("/metrics", "/livez", "/readyz")} == {200}


def test_a_port_in_use_is_one_clear_error(world):
    with socket.create_server(("127.0.0.1", world.port)):
        assert f"Cannot listen on 127.0.0.1:{world.port} (ops.listen)" in world.run("run", code=2).err


def test_promtool_accepts_the_metrics(world):
    promtool = tool("promtool", "prometheus")
    following(world)
    texts = [world.get("/metrics")[1]]
    lose_history(world)
    for text in [*texts, world.get("/metrics")[1]]:
        done = subprocess.run([promtool, "check", "metrics"], input=text, capture_output=True, text=True)
        assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_a_source_with_finite_history_shows_its_gaps_and_its_window():
    status = status_of("inventory", "steamcall", Report("following"), Progress(gaps=2))
    shown = {name: value for name, _, value in stream_figures(status) if value is not None}
    assert (shown["coverage_gaps"], shown["history_window_seconds"]) == (2, 604_800)
    assert "pending_positions" not in shown


def test_a_costly_answer_is_shared_for_a_while_and_then_made_anew():
    def make(request):
        until = time.thread_time() + 0.1
        while time.thread_time() < until:
            pass
        return Outgoing(200)

    answer = Cached(make)
    first = answer(None)
    assert answer(None) is first
    eventually(lambda: answer(None) is not first)


def test_each_metric_is_documented_once():
    manual = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    documented = re.findall(r"^\| `consumer_(\w+)`", manual, re.MULTILINE)
    assert sorted(documented) == sorted([*HELP, "request_duration_seconds", "request_errors_total"])
