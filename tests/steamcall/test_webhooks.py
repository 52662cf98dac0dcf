"""Deliveries that SteamCall pushes to the receiver."""

import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from consumer.errors import InvalidDelivery, Misconfigured
from consumer.sandbox.steamcall import signed_headers
from consumer.sandbox.steamcall.history import Event
from consumer.sources.steamcall.deliveries import accept, read_keys
from tests.support import eventually, free_port

KEY_ID, SECRET, SENT_AT = "whk_" + "e" * 32, "BwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwc", 1798884006
EVENT_ID, PROJECT, REFRESH = "evt_" + "a" * 32, "prj_" + "b" * 32, "cccccccc-cccc-4ccc-8ccc-cccccccccccc"
BODY = (
    f'{{"id":"{EVENT_ID}","version":1,"type":"inventory.refresh.completed","occurred_at":"2027-01-02T10:00:05Z",'
    f'"project_id":"{PROJECT}","data":{{"refresh_id":"{REFRESH}","state":"completed","outcome":"complete_changed"}},'
    f'"links":{{"refresh":"/v2/steam/inventory-refreshes/{REFRESH}"}}}}'
).encode()
SIGNATURE = f"v1:{KEY_ID}:ewUvxf5010mwQUwXYlj6p1lrho4Vyzvt8pXzIIxKGEo"
HEADERS = {
    "content-type": "application/json",
    "webhook-id": EVENT_ID,
    "webhook-timestamp": str(SENT_AT),
    "webhook-signature": SIGNATURE,
}
DAY_MILLIS = 86_400_000


def accepted(headers=None, more=(), body=BODY, now=SENT_AT, project=PROJECT):
    return accept([*(HEADERS | (headers or {})).items(), *more], body, {KEY_ID: b"\7" * 32}, project, now)


def resigned(body, event_id=EVENT_ID):
    return {"headers": signed_headers({KEY_ID: SECRET}, event_id, body, SENT_AT), "body": body}


@pytest.mark.parametrize("offset", [-300, 0, 300])
def test_the_published_vector_is_accepted(offset):
    assert json.loads(accepted(now=SENT_AT + offset).event) == json.loads(BODY)


@pytest.mark.parametrize(
    "spoiled",
    [
        {"now": SENT_AT + 301},
        {"now": SENT_AT - 301},
        {"body": BODY + b"\n"},
        {"project": "prj_" + "0" * 32},
        {"more": [("webhook-id", EVENT_ID)]},
        {"more": [("padding", "x" * 4000)]},
        {"headers": {"content-type": "text/plain"}},
        {"headers": {"webhook-timestamp": "²"}},
        {"headers": {"webhook-signature": ""}},
        {"headers": {"webhook-signature": SIGNATURE[:-1] + "p"}},  # the same bytes, spelt another way
        {"headers": {"webhook-signature": SIGNATURE.replace("whk_e", "whk_f")}},
        {"headers": {"webhook-signature": f"{SIGNATURE} {SIGNATURE}"}},
        resigned(BODY, "evt_" + "0" * 32),
        resigned(BODY.replace(b"complete_changed", b"incomplete")),
        resigned(b"\xff"),
    ],
    ids=range(15),
)
def test_a_bad_or_stale_delivery_is_refused(spoiled):
    with pytest.raises(InvalidDelivery):
        accepted(**spoiled)


def test_a_keys_file_may_come_from_windows_and_a_bad_one_is_not_quoted(tmp_path):
    path = tmp_path / "keys"
    path.write_bytes(f"\ufeff{KEY_ID} {SECRET}\r\n\r\n".encode())
    assert read_keys(path) == {KEY_ID: b"\7" * 32}
    path.write_text(SECRET)
    with pytest.raises(Misconfigured) as refused:
        read_keys(path)
    assert SECRET not in refused.value.message


@pytest.mark.both
def test_a_delivery_is_applied_once_and_never_moves_the_cursor(world):
    world.count_events()
    world.receive_webhooks()
    world.follow()
    cursor, event = world.cursor(), world.steam.finish(captured=False)
    assert [world.deliver(event), world.deliver(event), world.deliver()] == [204] * 3
    eventually(lambda: world.held() == world.served())
    assert world.cursor() == cursor
    assert world.deliver(Event(event.id, event.type, event.refresh_id, 0, event.json + b" ")) == 400
    headers, body = world.steam.webhook(event)
    assert world.post(headers, body + b" ") == 400
    assert world.post(headers, body + b" " * 16_384) == 413
    assert world.post(headers, body, "/steamcall/other") == 404
    assert world.post(headers, body, method="PUT") == 405
    world.steam.emit(event)
    world.until_in_step()
    assert world.counted() == {event.id: 1}


@pytest.mark.both
def test_a_delivery_to_a_halted_stream_outlives_a_kill_and_a_reconcile(world):
    world.count_events()
    world.receive_webhooks()
    daemon = world.follow()
    backup, before = world.steam.backup(), world.steam.finish()
    world.until_in_step()
    world.steam.require_recovery()
    world.until_state("halted", "recovery_required")
    during = world.steam.finish()
    assert [world.deliver(before), world.deliver(during)] == [204, 204]
    daemon.kill()
    assert world.counted() == {before.id: 1}
    world.steam.restore(backup)
    world.reconcile()
    world.once()
    assert world.counted() == {before.id: 1, during.id: 1}
    assert during.refresh_id in world.held()


def test_a_late_delivery_does_not_overwrite_a_later_outcome(world):
    world.count_events()
    world.receive_webhooks()
    older = world.steam.finish(captured=False)
    eventually(lambda: world.steam.now_millis() > older.occurred_at)
    world.steam.finish(older.refresh_id, "incomplete")
    world.follow()
    assert world.deliver(older) == 204
    eventually(world.counted)
    assert world.held() == {older.refresh_id: ("failed", "incomplete", True)}


def test_the_duplicate_record_lasts_35_days_and_not_for_ever(world):
    world.receive_webhooks()
    world.follow()
    old, recent = world.steam.write(2)
    world.until_in_step()
    assert [world.deliver(old), world.deliver(recent)] == [204, 204]
    eventually(lambda: not world.rows("SELECT 1 FROM witness_inbox WHERE event IS NOT NULL"))
    tables = ("witness_seen", "witness_inbox")
    for table in tables:
        for event, days in ((old, 60), (recent, 35)):
            world.rows(f"UPDATE {table} SET at_millis = at_millis - {days * DAY_MILLIS} WHERE event_id = ?", [event.id])
    new = world.steam.finish()
    assert world.deliver(new) == 204
    world.until_in_step()
    for table in tables:
        assert {key for (key,) in world.rows(f"SELECT event_id FROM {table}")} == {recent.id, new.id}


def test_keys_rotate_with_no_restart(world):
    world.receive_webhooks()
    world.follow()
    signed_before = world.steam.webhook()
    world.steam.rotate_signing_key()
    assert world.deliver() == 204  # by the previous key, which is all that we have
    world.save_signing_keys()
    assert world.post(*signed_before) == 204
    world.steam.rotate_signing_key(keep_previous=False)
    assert world.deliver() == 400
    world.save_signing_keys()
    assert (world.deliver(), world.post(*signed_before)) == (204, 400)
    (world.folder / "webhook.keys").unlink()
    assert world.deliver() == 204


@pytest.mark.postgres
def test_a_standby_receives_for_the_writer_and_answers_503_while_it_cannot_store(world):
    world.receive_webhooks()
    world.follow()
    world.config["ops"]["listen"] = f"127.0.0.1:{free_port()}"
    world.receive_webhooks()
    world.start()
    assert world.deliver(world.steam.finish(captured=False)) == 204
    eventually(lambda: world.held() == world.served())
    with world.destination.cluster.down():
        assert world.deliver() == 503


@pytest.mark.postgres
def test_a_delivery_is_stored_though_a_takeover_ends_its_transaction(world):
    world.receive_webhooks()
    world.follow()
    storing = f"SELECT pid FROM pg_locks WHERE relation = '{world.destination.schema}.witness_inbox'::regclass"
    storing += " AND mode = 'RowExclusiveLock' AND NOT granted"
    admin = world.destination.cluster.admin
    with ThreadPoolExecutor() as pool, psycopg.connect(world.destination.url) as other:
        other.execute(f"LOCK {world.destination.schema}.witness_inbox IN SHARE MODE")
        answer = pool.submit(world.deliver, world.steam.finish(captured=False))
        eventually(lambda: admin(f"SELECT pg_terminate_backend(pid, 5000) FROM ({storing}) waiting"))
    assert answer.result() == 204
    eventually(lambda: world.held() == world.served())


def test_nothing_is_stored_for_a_mirror_of_another_project(world):
    world.once()
    world.receive_webhooks()
    world.steam.project_id = world.stream["project_id"] = PROJECT
    world.start()
    assert world.deliver(world.steam.finish()) == 503
    assert world.rows("SELECT * FROM witness_inbox") == []


def test_a_reload_keeps_receiving_even_if_it_names_a_busy_port(world):
    world.receive_webhooks()
    daemon = world.follow()
    daemon.signal(signal.SIGHUP)
    eventually(lambda: daemon.logs("reloaded"))
    assert world.deliver() == 204
    working = world.config["receiver"]
    with socket.create_server(("127.0.0.1", 0)) as busy:
        world.config["receiver"] = {"listen": f"127.0.0.1:{busy.getsockname()[1]}"}
        world.save()
        daemon.signal(signal.SIGHUP)
        eventually(lambda: daemon.logs("reload_failed"))
    world.config["receiver"] = working
    assert world.deliver() == 204


def test_a_reload_that_changes_the_stream_keeps_the_receivers_port(world):
    world.receive_webhooks()
    daemon = world.follow()
    world.stream["poll_seconds"] = 7
    world.save()
    daemon.signal(signal.SIGHUP)
    eventually(lambda: daemon.logs("reloaded") or daemon.logs("reload_failed"))
    assert not daemon.logs("reload_failed") and world.deliver() == 204
