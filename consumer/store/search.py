"""Ranked literal search of what the views show."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from consumer.errors import Misconfigured
from consumer.model import Record
from consumer.store.database import Match, Sql, storable
from consumer.store.visible import SHOWN, records
from consumer.store.words import BETWEEN_WORDS, folded, words

QUERY_CHARACTERS_MAX = 1000
SNIPPET_CHARACTERS = 160


class Hit(NamedTuple):
    record: Record
    score: float  # higher is better, within one search
    snippet: str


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
    texts = f"{sql.dialect.record_text} || ' ' || coalesce(r.more_text, '')"
    literal = sql.dialect.find.format(text=texts, part="?") + " > 0"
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
