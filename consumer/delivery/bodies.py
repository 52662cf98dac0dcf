"""The bodies of messages. A record's JSON is joined in as text: it is neither parsed nor changed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct

from consumer.base.text import timestamp
from consumer.model import Batch, Removal
from consumer.store.outbox import RECORDS, Draft, byte_size
from consumer.store.streams import as_json

ENVELOPE_BYTES_MAX = 320  # with the longest name of a stream


class Changes(Struct):
    stream: str
    puts: list[Raw]
    removals: list[Removal]


class Changed(Struct):
    timestamp: str
    data: Changes


def changed(batch: Batch, next_sequence: Callable[[], int], now_millis: int, bytes_max: int) -> Iterator[Draft]:
    """A record that is over the cap by itself goes alone, whole."""
    room, at = bytes_max - ENVELOPE_BYTES_MAX, timestamp(now_millis)
    ids = [put.record_id for put in batch.puts]
    texts = [put.json for put in batch.puts] + [as_json(removal) for removal in batch.removals]
    for start, end in spans(texts, room):
        middle = max(start, min(end, len(ids)))
        puts = dict(zip(ids[start:middle], texts[start:middle], strict=True))
        yield draft(batch.stream, batch.epoch, next_sequence(), at, puts, texts[middle:end])


def spans(texts: Sequence[str], room: int) -> Iterator[tuple[int, int]]:
    start = used = 0
    for index, text in enumerate(texts):
        size = byte_size(text) + 1
        if used and used + size > room:
            yield start, index
            start, used = index, 0
        used += size
    if used:
        yield start, len(texts)


def merged(run: Sequence[Draft]) -> Draft:
    """One message that leaves a receiver as these would: the last word on each record stands."""
    puts: dict[str, str] = {}
    removals: dict[str, str] = {}
    for message in run:
        body = msgspec.json.decode(message.body, type=Changed)
        for record_id, text in zip(msgspec.json.decode(message.put_ids), body.data.puts, strict=True):
            puts[record_id] = bytes(text).decode()
            removals.pop(record_id, None)
        for removal in body.data.removals:
            removals[removal.record_id] = as_json(removal)
            puts.pop(removal.record_id, None)
    return draft(body.data.stream, run[-1].epoch, run[-1].sequence, body.timestamp, puts, list(removals.values()))


def draft(stream: str, epoch: int, sequence: int, at: str, puts: Mapping[str, str], removals: Sequence[str]) -> Draft:
    body = (
        f'{{"type":"{RECORDS}","timestamp":"{at}","data":{{"stream":{as_json(stream)},"epoch":{epoch},'
        f'"sequence":{sequence},"puts":[{",".join(puts.values())}],"removals":[{",".join(removals)}]}}}}'
    )
    return Draft(sequence, RECORDS, epoch, body, len(puts) + len(removals), as_json(list(puts)))


def notice(kind: str, sequence: int, data: Mapping[str, Any], now_millis: int) -> Draft:
    body = as_json({"type": kind, "timestamp": timestamp(now_millis), "data": data})
    return Draft(sequence, kind, data["epoch"], body)
