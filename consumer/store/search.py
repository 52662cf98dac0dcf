"""Ranked literal search of what the views show."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from consumer.errors import Misconfigured
from consumer.model import Indexing, Record
from consumer.store import schema, visible
from consumer.store.database import POSITION_BITS, Ranking, Sql, storable
from consumer.store.streams import StreamRow
from consumer.store.words import BETWEEN_WORDS, folded, indexed_words, stem, words

QUERY_CHARACTERS_MAX = 1000
QUERY_WORDS_MAX = 32
FILTERS_MAX = 16
SNIPPET_CHARACTERS = 160
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")


class Hit(NamedTuple):
    record: Record
    score: float  # higher is better, within one search
    snippet: str
    stream: str


class Query(NamedTuple):
    """Each term of `text` is a phrase, so `POL-358` finds those two words side by side."""

    text: str
    any_term: bool
    tags: Sequence[str]
    kind: str | None
    since_millis: int | None
    until_millis: int | None
    where: Mapping[str, str]
    limit: int


def search(sql: Sql, streams: Sequence[StreamRow], query: Query, now_millis: int) -> list[Hit]:
    terms, filters = terms_of(query.text), filters_of(sql, query)
    if not (terms or filters):
        return []
    # The index holds no punctuation, so a term of nothing else is looked for in the texts.
    literals, worded = [term for term in terms if not words(term)], [term for term in terms if words(term)]
    if literals and not (query.any_term and worded):
        texts = f"{sql.dialect.record_text} || ' ' || coalesce(r.more_text, '')"
        found = [sql.dialect.find.format(text=texts, part="?") + " > 0"] * len(literals)
        filters.append((f"({(' OR ' if query.any_term else ' AND ').join(found)})", [*literals]))
    filters.append((schema.unexpired("?"), [now_millis]))
    condition, params = " AND ".join(it for it, _ in filters), [value for _, values in filters for value in values]
    alike: dict[Indexing, list[StreamRow]] = {}
    for stream in streams:
        alike.setdefault(stream.progress.indexing, []).append(stream)
    ranked = []
    for indexing, rows in alike.items():
        phrases = list(dict.fromkeys(" ".join(indexed_words(term, indexing)) for term in worded))
        ids, records = sorted(row.id for row in rows), sum(row.progress.records for row in rows)
        ranking = Ranking(ids, records, phrases, query.any_term, condition, params, query.limit)
        ranked += sql.rank(ranking) if phrases else latest(sql, ranking)
    ranked = sorted(ranked, key=lambda row: (-row[1], row[2]))[: query.limit]
    return hits(sql, streams, [(key, float(score) if worded else 0.0) for key, score, _ in ranked], terms)


def terms_of(text: str) -> list[str]:
    """Each once. With the limit on words, that bounds a query's cost."""
    if len(text) > QUERY_CHARACTERS_MAX:
        raise Misconfigured(f"The search text is over {QUERY_CHARACTERS_MAX:,} characters. Shorten it.")
    terms = {" ".join(words(term)) or term: term for term in storable(text).split()}
    if sum(len(term.split()) for term in terms) > QUERY_WORDS_MAX:
        raise Misconfigured(f"The search text has over {QUERY_WORDS_MAX} words. Keep those that matter most.")
    return list(terms.values())


def filters_of(sql: Sql, query: Query) -> list[tuple[str, list[Any]]]:
    """Conditions on `witness_records r`, each with its parameters."""
    tags = dict.fromkeys(map(storable, query.tags))
    if len(tags) + len(query.where) > FILTERS_MAX:
        raise Misconfigured(f"A search takes at most {FILTERS_MAX} tags and metadata filters. Give fewer.")
    filters: list[tuple[str, list[Any]]] = [(sql.dialect.has_tag, [tag]) for tag in tags]
    for key, value in query.where.items():
        is_scalar = value in ("true", "false", "null") or (NUMBER.fullmatch(value) and math.isfinite(float(value)))
        filters.append((sql.dialect.has_metadata, [storable(key), storable(value), value if is_scalar else None]))
    bounds = {
        "r.kind = ?": query.kind and storable(query.kind),
        "r.event_time_millis >= ?": query.since_millis,
        "r.event_time_millis < ?": query.until_millis,
    }
    return filters + [(condition, [value]) for condition, value in bounds.items() if value is not None]


def latest(sql: Sql, ranking: Ranking) -> list[tuple[Any, ...]]:
    """With no word to rank by, the latest come first."""
    return sql.rows(
        f"""SELECT r.id, coalesce(r.event_time_millis, 0) AS score, r.record_id FROM witness_records r
        WHERE r.stream_id IN ({", ".join(map(str, ranking.stream_ids))}) AND {ranking.condition}
        ORDER BY score DESC, r.record_id LIMIT ?""",
        [*ranking.params, ranking.limit],
    )


def hits(sql: Sql, streams: Sequence[StreamRow], ranked: list[tuple[int, float]], terms: list[str]) -> list[Hit]:
    found: dict[int, Hit] = {}
    for stream in streams:
        if scores := {key: score for key, score in ranked if key >> POSITION_BITS == stream.id}:
            patterns = [pattern_of(term, stream.progress.indexing) for term in sorted(terms, key=len, reverse=True)]
            for key, record in zip(scores, visible.records(sql, stream.id, list(scores)), strict=True):
                text = f"{record.text} {record.more_text}".strip()
                found[key] = Hit(record, scores[key], snippet(text, patterns), stream.name)
    return [found[key] for key, _ in ranked]


def pattern_of(term: str, indexing: Indexing) -> str:
    """A stem may end in an e or an i that its word lacks."""
    parts = [stem(word).rstrip("ei") if indexing == "stems" else word for word in words(term)]
    return (r"\w*+" * (indexing == "stems") + BETWEEN_WORDS).join(map(re.escape, parts)) or re.escape(term)


def snippet(text: str, patterns: Sequence[str]) -> str:
    """The record's own text around the first of these that it holds."""
    plain = folded(text)
    found = next(filter(None, (re.search(pattern, plain) for pattern in patterns)), None)
    # Folding can change a text's length, so find the prefix that folds to the match's offset.
    low, high = 0, len(text) if found else 0
    while found and low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if len(folded(text[:middle])) < found.start() else (low, middle)
    start = max(0, min(low - SNIPPET_CHARACTERS // 3, len(text) - SNIPPET_CHARACTERS))
    end = start + SNIPPET_CHARACTERS
    return ("…" if start else "") + " ".join(text[start:end].split()) + ("…" if end < len(text) else "")
