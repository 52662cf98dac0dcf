"""The routes that read records."""

import re
from bisect import bisect_right

import msgspec
from msgspec import Raw

from . import wire
from .errors import refusal, require
from .records import Record
from .state import Call


class Searched(msgspec.Struct):
    payload: wire.Payload


class Reviewed(msgspec.Struct):
    review: Raw = Raw(b"null")


def query(call: Call, request: wire.QueryRequest) -> bytes:
    wanted = request.filter
    require(1 <= wanted.limit <= 1000 and 1 <= wanted.scan_limit <= 10_000)
    filtered = (wanted.tag, wanted.episode_type, wanted.text_contains) != (None, None, None)
    ids, records, eligibility = call.store.sorted_ids(), call.store.records, call.eligibility()
    start = bisect_right(ids, wanted.after or "")
    found: list[bytes] = []
    scanned, next_after = 0, None
    for index in range(start, len(ids)):
        record = records[ids[index]]
        scanned += 1
        if eligibility.allows(record) and (not filtered or matches(record, wanted)):
            found.append(record.json)
        if len(found) == wanted.limit or scanned == wanted.scan_limit:
            next_after = record.id
            break
    page = {
        "next_after": next_after,
        "scanned_records": scanned,
        "dependency_work": Raw(eligibility.work),
        "records": Raw(b"[%b]" % b",".join(found)),
    }
    return call.answer(1, page=page)


def matches(record: Record, wanted: wire.Filter) -> bool:
    payload = msgspec.json.decode(record.json, type=Searched).payload
    texts = (payload.content.primary, payload.content.secondary or "", payload.content.context or "")
    return (
        (wanted.tag is None or wanted.tag in payload.tags)
        and wanted.episode_type in (None, payload.episode_type)
        and any((wanted.text_contains or "").lower() in text.lower() for text in texts)
    )


def batch(call: Call, request: wire.BatchRequest) -> bytes:
    ids = request.record_ids
    require(1 <= len(ids) <= 100 and len(set(ids)) == len(ids))
    records, eligibility = call.store.records, call.eligibility()
    entries, record_bytes = [], 0
    for record_id in ids:
        json = b"null"
        if record := records.get(record_id):
            record_bytes += len(record.json)
            if eligibility.allows(record):
                json = record.json
        entries.append(b'{"record_id":"%b","record":%b}' % (record_id.encode(), json))
    require(record_bytes <= call.limits.batch_bytes)
    result = {
        "evaluated_at_millis": call.now,
        "record_bytes": record_bytes,
        "dependency_work": Raw(eligibility.work),
        "entries": Raw(b"[%b]" % b",".join(entries)),
    }
    return call.answer(1, batch=result)


def review_state(call: Call, request: wire.ReviewStateRequest) -> bytes:
    """The one route that also shows a hidden record, though not its content."""
    record = call.store.records.get(request.record_id)
    if record is None:
        raise refusal("review_not_found")
    state = {
        "record_id": record.id,
        "revision": record.revision,
        "review": msgspec.json.decode(record.json, type=Reviewed).review,
        "deleted": record.deleted,
        "expired": record.valid_until is not None and call.now >= record.valid_until,
    }
    return call.answer(1, state=state)


def one(call: Call, request: wire.RecordRequest) -> bytes:
    require(re.match(wire.UUID_PATTERN, request.record_id))
    record = call.store.records.get(request.record_id)
    if record is None or not call.eligibility().allows(record):
        raise refusal("record_not_found")
    return call.answer(1, record=Raw(record.json))
