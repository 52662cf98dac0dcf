"""A record as a row. Its JSON is stored whole, and the columns read out of it are made safe for both databases."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import msgspec

from consumer.model import Record
from consumer.store.database import NO_NUL, NUL, u64

COLUMNS = (
    *("id", "stream_id", "record_id", "revision", "expires_at_millis", "valid_until_millis", "created_at_millis"),
    *("modified_at_millis", "event_time_millis", "applied_at_millis", "evidence", "kind", "text_at", "text_length"),
    *("tags", "metadata", "record", "text", "more_text", "search_text"),
)
NESTING_MAX = 900
MAYBE_REFUSED = re.compile(r"\\u[0dD]|[eE][+-]?\d{4}|\d{1000}")
STRING_OR_NUMBER = re.compile(r'"(?:[^"\\]++|\\.)*+"|-?\d[\d.eE+-]*+')
ESCAPE = re.compile(r"(?i)\\ud[89ab]..\\ud[c-f]..|(\\u0000|\\ud[89a-f]..)|\\.")
HUGE_NUMBER = re.compile(r"[eE][+-]?0*[1-9]\d{3}|\d{1000}")

encode = msgspec.json.Encoder().encode


def as_rows(
    stream_id: int,
    first_id: int,
    records: Sequence[Record],
    evidence: Mapping[str, str],
    now_millis: int,
    search_text: Callable[[str, str], str | None],
) -> Iterator[tuple[Any, ...]]:
    """In the order of `COLUMNS`. The text is stored as its place in the JSON, if it has one."""
    for key, record in enumerate(records, first_id):
        kind, text, tags = record.kind, record.text, encode(record.tags).decode()
        if "\\" in tags:
            tags = encode([tag.replace(NUL, NO_NUL) for tag in record.tags]).decode()
        text_at, text_length = record.json.find(text) + 1, len(text)
        if not text_at and NUL not in text:  # a negative length marks a JSON string, with its quotes and escapes
            literal = encode(text).decode()
            text_at, text_length = record.json.find(literal) + 1, -len(literal)
        yield (
            key,
            stream_id,
            record.record_id,
            u64(record.revision),
            record.valid_until_millis,
            record.valid_until_millis,
            record.created_at_millis,
            record.modified_at_millis,
            record.event_time_millis,
            now_millis,
            evidence.get(record.record_id),
            kind and kind.replace(NUL, NO_NUL),
            text_at or None,
            text_length if text_at else None,
            tags,
            None if record.metadata_json == "{}" else jsonb_safe(record.metadata_json),
            record.json,
            None if text_at else text.replace(NUL, NO_NUL),
            record.more_text.replace(NUL, NO_NUL) or None,
            search_text(text, record.more_text),
        )


def text_in(json: str, at: int, length: int) -> str:
    part = json[at - 1 : at - 1 + abs(length)]
    return part if length >= 0 else msgspec.json.decode(part, type=str)


def jsonb_safe(json: str) -> str:
    """The same JSON, less what PostgreSQL's `jsonb` refuses.

    NUL and lone surrogates become U+FFFD. A number with thousands of digits becomes null, and so does a whole
    value that is nested deeper than `NESTING_MAX`.
    """
    if len(json) > 2 * NESTING_MAX:
        brackets = re.findall(r"[\[\]{}]", STRING_OR_NUMBER.sub("", json))
        if max(accumulate(1 if it in "[{" else -1 for it in brackets), default=0) > NESTING_MAX:
            return "null"
    return STRING_OR_NUMBER.sub(safe_token, json) if MAYBE_REFUSED.search(json) else json


def safe_token(token: re.Match[str]) -> str:
    if token[0].startswith('"'):
        return ESCAPE.sub(lambda escape: NO_NUL if escape[1] else escape[0], token[0])
    return "null" if HUGE_NUMBER.search(token[0]) else token[0]
