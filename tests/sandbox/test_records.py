"""QilbeeDB's records: writing, eligibility, scans and budgets."""

import json

import pytest

from .support import PAYLOAD, UNKNOWN_ID, V1, error


def test_the_read_routes_agree_with_visible(api):
    ids = list(dict.fromkeys(api.partition.write(100, words=3)))
    visible = {key: json.loads(text) for key, text in api.partition.visible().items()}
    assert 0 < len(visible) < len(ids)
    assert api.query().json()["page"]["records"] == list(visible.values())
    entries = api.batch([*ids, UNKNOWN_ID]).json()["batch"]["entries"]
    assert entries == [{"record_id": key, "record": visible.get(key)} for key in [*ids, UNKNOWN_ID]]
    some_id = next(iter(visible))
    assert api.partition.visible()[some_id].encode() in api.record(some_id).body
    assert error(api.record(UNKNOWN_ID)) == (404, "record_not_found")
    assert api.record(some_id, "&other=1").status == api.record("no-uuid").status == 400
    assert api.batch([some_id, some_id]).status == 400


def test_a_scan_counts_hidden_keys_and_ends_only_when_they_run_out(api):
    ids = sorted(api.partition.write(4, "creates"))
    api.partition.delete(ids[0])

    def scan(**members):
        page = api.query(**members).json()["page"]
        return (
            [record["record_id"] for record in page["records"]],
            page["scanned_records"],
            page["next_after"],
        )

    assert scan(scan_limit=1) == ([], 1, ids[0])
    assert scan(limit=3) == (ids[1:], 4, ids[3])
    assert scan(after=ids[3]) == ([], 0, None)
    wanted = api.partition.create("Green TEA", tags=["x"], episode_type={"Custom": "memo"})
    for narrowed in ({"tag": "x"}, {"episode_type": {"Custom": "memo"}}, {"text_contains": "green tea"}):
        assert scan(**narrowed) == ([wanted], 5, None)


@pytest.mark.parametrize("change", ["update", "delete", "approve", "expire"])
def test_a_change_to_an_ancestor_hides_its_descendants(api, change):
    partition = api.partition
    source = partition.create(valid_until_millis=api.server.now_millis() + 1000)
    child = partition.derive([source])
    grandchild = partition.derive([child])
    partition.attach_embedding(source)
    assert len(partition.visible()) == 3
    {
        "update": lambda: partition.update(source),
        "delete": lambda: partition.delete(source),
        "approve": lambda: partition.review(source, "approved"),
        "expire": lambda: setattr(api.clock, "now", api.clock.now + 1),
    }[change]()
    assert not {child, grandchild} & set(partition.visible())


def test_a_rejection_can_be_lifted(api):
    source = api.partition.create()
    child = api.partition.derive([source])
    command = {"contract_version": 1, "record_id": child, "evidence_ref": "e"}
    for revision, (disposition, status) in enumerate([("rejected", 404), ("unreviewed", 200)], 1):
        command |= {"idempotency_key": disposition, "expected_revision": revision, "disposition": disposition}
        assert api.post(f"{V1}/reviews", command=command).json()["receipt"]["revision"] == revision + 1
        assert api.record(child).status == status
    assert {"review", "derivation"} <= set(api.record(child).json()["record"])
    api.partition.review(source, "rejected")
    api.partition.update(source)
    assert "review" not in api.record(source).json()["record"]


def test_commands_fail_in_order(api):
    created = api.command("create", "once", record=PAYLOAD)
    record_id = created.json()["receipt"]["record_id"]
    assert api.command("create", "once", record=PAYLOAD | {"tags": []}).body == created.body
    assert error(api.command("create", "once", record=PAYLOAD | {"tags": ["a"]}))[1] == "idempotency_conflict"
    assert api.command("create", record=PAYLOAD | {"event_time_millis": 2**62}).status == 400
    derived_id = api.derive((record_id, 1)).json()["receipt"]["record_id"]

    def update(record_id, revision):
        return api.command("update", record_id=record_id, expected_revision=revision, record=PAYLOAD)

    assert error(update(derived_id, 1)) == (409, "idempotency_conflict")
    assert error(update(UNKNOWN_ID, 1)) == (404, "record_not_found")
    assert update(record_id, 1).json()["receipt"]["revision"] == 2
    assert api.command("delete", record_id=record_id, expected_revision=2).status == 200
    assert error(update(record_id, 2)) == (409, "revision_conflict")
    assert error(update(record_id, 3)) == (404, "record_not_found")
    assert [api.derive(*sources).status for sources in ([], [(UNKNOWN_ID, 1)], [(record_id, 3)])] == [
        400,
        404,
        409,
    ]
    assert api.partition.tip == 4


def test_derivation_graphs_are_bounded(api):
    chain = [api.partition.create()]
    for _ in range(8):
        chain.append(api.partition.derive(chain[-1:]))
    assert api.derive((chain[-1], 1)).status == 400
    wide = [(api.partition.derive(api.partition.write(15, "creates")), 1) for _ in range(4)]
    assert api.derive(*wide).status == 200
    assert api.derive(*wide, (chain[0], 1)).status == 400


def test_going_over_a_budget_looks_like_a_bad_value(api):
    sources = api.partition.write(3, "creates")
    derived = [api.partition.derive(sources[:2]), api.partition.derive(sources[1:])]
    batch = api.batch(derived).json()["batch"]
    assert batch["dependency_work"]["records_examined"] == 3
    out_of_range = api.query(limit=0).body
    for limit, used in [
        ("dependency_lookups", 3),
        ("dependency_bytes", batch["dependency_work"]["bytes_examined"]),
        ("batch_bytes", batch["record_bytes"]),
    ]:
        setattr(api.server.limits, limit, used - 1)
        assert api.batch(derived).body == out_of_range
        assert api.query().status == (200 if limit == "batch_bytes" else 400)
        assert api.batch(derived[:1]).status == 200
        setattr(api.server.limits, limit, used)


@pytest.mark.parametrize(
    ("mix", "fewest", "most"), [("creates", 400, 400), ("mixed", 230, 300), ("hot", 1, 1), ("deleted", 5, 45)]
)
def test_mixes_leave_the_expected_share_visible(api, mix, fewest, most):
    api.partition.write(400, mix)
    assert api.partition.tip == 400
    assert fewest <= len(api.partition.visible()) <= most


def test_shapes(api):
    source, derived = api.partition.write(2, "derived", chinese=True, embedding=8, valid_until_millis=2**50)
    record = api.record(derived).json()["record"]
    content = record["payload"]["content"]
    assert record["derivation"]["sources"] == [{"record_id": source, "revision": 1}]
    assert (len(content["embedding"]), content["primary"].isascii()) == (8, False)
    assert record["payload"]["valid_until_millis"] == 2**50
