"""Reading what the views show: by id, in order, or by ranked literal search."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.json import decode

from consumer.errors import Misconfigured
from consumer.model import Record
from consumer.store import schema
from consumer.store.database import Match, Sql
from consumer.store.records import cleaned
from consumer.store.words import BETWEEN_WORDS, folded, words

QUERY_CHARACTERS_MAX = 1000
SNIPPET_CHARACTERS = 160
SHOWN = f"s.id = ? AND r.stream_id = s.id AND {schema.visible('?')}"


class Hit(NamedTuple):
    record: Record
    score: float  # higher is better, within one search
    snippet: str


def shown(sql: Sql, stream_id: int, now_millis: int, comparison: str, record_id: str, limit: int) -> list[Record]:
    """In id order, where `comparison` is "=" or ">"."""
    found = sql.rows(
        f"""SELECT r.id FROM witness_streams s CROSS JOIN witness_records r
        WHERE {SHOWN} AND r.stream_id = ? AND r.record_id {comparison} ? ORDER BY r.record_id LIMIT ?""",
        [stream_id, now_millis, stream_id, storable(record_id), limit],
    )
    return records(sql, stream_id, [key for (key,) in found])


def records(sql: Sql, stream_id: int, keys: list[int]) -> list[Record]:
    """The rows with these keys, in that order."""
    rows = sql.rows(
        """SELECT id, record_id, coalesce(revision, 0), record, kind, text, more_text, tags, created_at_millis,
        modified_at_millis, event_time_millis, valid_until_millis FROM witness_records WHERE id = ANY(?)""",
        [keys],
    )
    cited = defaultdict[str, list[tuple[str, int]]](list)
    links = "SELECT record_id, source_id, revision FROM witness_links WHERE stream_id = ? AND record_id = ANY(?)"
    for record_id, source_id, revision in sql.rows(links, [stream_id, [row[1] for row in rows]]):
        cited[record_id].append((source_id, int(revision)))
    found = {}
    for key, name, revision, json, kind, text, more, tags, *times in rows:
        found[key] = Record(name, int(revision), json, kind, text, more or "", decode(tags), *times)
        found[key].sources = sorted(cited[name])
    return [found[key] for key in keys]


def search(
    sql: Sql, stream_id: int, now_millis: int, text: str, *, tags: Sequence[str], kind: str | None, limit: int
) -> list[Hit]:
    """Every term must occur. A term is a phrase, so `POL-358` finds those two words side by side."""
    if len(text) > QUERY_CHARACTERS_MAX:
        raise Misconfigured(f"The search text is over {QUERY_CHARACTERS_MAX:,} characters. Shorten it.")
    terms = storable(text).split()
    if not terms:
        return []
    phrases = [" ".join(found) for term in terms if (found := words(term))]
    match = sql.match(phrases) if phrases else Match("witness_records r", "1 = 1", "0.0", [])
    # The index holds no punctuation, so a term of nothing else is looked for in the texts.
    literal = sql.dialect.contains.format(column="r.text || ' ' || coalesce(r.more_text, '')")
    filters = [(literal, term) for term in terms if not words(term)]
    filters += [(sql.dialect.has_tag, storable(tag)) for tag in tags]
    filters += [] if kind is None else [("r.kind = ?", storable(kind))]
    ranked = sql.rows(
        f"""SELECT r.id, {match.score} AS score FROM {match.tables} CROSS JOIN witness_streams s
        WHERE {match.condition} AND {SHOWN} {"".join(f" AND {condition}" for condition, _ in filters)}
        ORDER BY score DESC, r.record_id LIMIT ?""",
        [*match.params, stream_id, now_millis, *(value for _, value in filters), limit],
    )
    best = records(sql, stream_id, [key for key, _ in ranked])
    return [
        Hit(record, float(score), snippet(f"{record.text} {record.more_text}".strip(), terms[0]))
        for record, (_, score) in zip(best, ranked, strict=True)
    ]


def storable(text: str) -> str:
    return cleaned(text.encode(errors="replace").decode())


def snippet(text: str, term: str) -> str:
    """The record's own text around the term."""
    wanted = BETWEEN_WORDS.join(map(re.escape, words(term))) or re.escape(term)
    found = re.search(wanted, folded(text))
    # Folding can change a text's length, so find the prefix that folds to the match's offset.
    low, high = 0, len(text) if found else 0
    while found and low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if len(folded(text[:middle])) < found.start() else (low, middle)
    start = max(0, min(low - SNIPPET_CHARACTERS // 3, len(text) - SNIPPET_CHARACTERS))
    end = start + SNIPPET_CHARACTERS
    return ("…" if start else "") + " ".join(text[start:end].split()) + ("…" if end < len(text) else "")
