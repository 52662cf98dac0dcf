"""Splits text into words, and searches the mirror for them."""

import functools
import math
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from consumer.errors import Misconfigured
from consumer.model import Indexing, Record
from consumer.store import schema
from consumer.store.database import POSITION_BITS, Dialect, Ranking, Sql, storable
from consumer.store.records import records_at
from consumer.store.streams import StreamRow

# Scripts written without spaces: Thai, Lao, Myanmar, Khmer, kana, Han and Hangul.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U000323af"
)
ACCENTS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u065f\u0670]")  # with Hebrew and Arabic points
# The vowel signs of Indic and South-East Asian scripts belong to their word, though `\w` leaves them out.
SIGNS = "".join(char for char in map(chr, range(0x0900, 0x1800)) if unicodedata.category(char).startswith("M"))
# Each character of an unspaced script is a word, so that a phrase query finds any run of them.
WORD = re.compile(rf"[{UNSPACED}](?<=[\w{SIGNS}])|(?:[^\W_{UNSPACED}]+|[{SIGNS}](?<![{UNSPACED}]))+")
ASCII_WORDS = bytes(ord(char.lower() if char.isascii() and char.isalnum() else " ") for char in map(chr, range(256)))
# Unicode has no decomposition for a letter with a stroke or a hook, but its name says which letter it is made from.
MARKED_LETTER = re.compile("LATIN SMALL LETTER ([A-Z]) WITH .*")
PLAIN_LETTERS = {"æ": "ae", "ð": "d", "þ": "th", "\u0131": "i", "œ": "oe"} | {
    char: found[1].lower()
    for char in map(chr, range(0xC0, 0x250))
    if not unicodedata.decomposition(char) and (found := MARKED_LETTER.fullmatch(unicodedata.name(char)))
}
SPECIAL_LETTER = re.compile(f"[{''.join(PLAIN_LETTERS)}]")


def folded(text: str) -> str:
    """Returns the text without case, accents or compatibility forms. A change here needs a migration of the index."""
    if text.isascii():
        return text.lower()
    plain = ACCENTS.sub("", unicodedata.normalize("NFKD", text))
    return SPECIAL_LETTER.sub(lambda found: PLAIN_LETTERS[found[0]], unicodedata.normalize("NFC", plain).casefold())


def words(text: str) -> list[str]:
    """Returns the folded words of a text."""
    if text.isascii():
        return text.encode().translate(ASCII_WORDS).decode().split()
    return WORD.findall(folded(text))


def indexed_words(text: str, indexing: Indexing) -> list[str]:
    """Returns the words of a text as this kind of index holds them."""
    if indexing == "none":
        return []
    return list(map(stem, words(text))) if indexing == "stems" else words(text)


@functools.lru_cache(20_000)
def stem(word: str) -> str:
    from snowballstemmer.english_stemmer import EnglishStemmer  # type: ignore[import-untyped]

    return str(EnglishStemmer().stemWord(word)) if word.isascii() and len(word) < 64 else word


QUERY_CHARACTERS_MAX = 1000
QUERY_WORDS_MAX = 32
FILTERS_MAX = 16
SNIPPET_CHARACTERS = 160
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")


class Hit(NamedTuple):
    """Holds one result of a search."""

    record: Record
    score: float  # higher is better, within one search
    snippet: str
    stream: str


def search(
    sql: Sql,
    streams: Sequence[StreamRow],
    terms: list[str],
    filters: list[tuple[str, list[Any]]],
    *,
    any_term: bool,
    limit: int,
    now_millis: int,
) -> list[Hit]:
    """Returns the best matches in these streams, with the best first.

    Each term is a phrase, so `POL-358` finds those two words side by side.
    """
    if not (terms or filters):
        return []
    filters = [*filters, (schema.unexpired("?"), [now_millis])]
    # The index holds no punctuation, so a term of nothing else is looked for in the texts.
    literals, worded = [term for term in terms if not words(term)], [term for term in terms if words(term)]
    if literals and not (any_term and worded):
        texts = f"{sql.dialect.record_text} || ' ' || coalesce(r.more_text, '')"
        found = [sql.dialect.find.format(text=texts, part="?") + " > 0"] * len(literals)
        filters.append((f"({(' OR ' if any_term else ' AND ').join(found)})", [*literals]))
    condition, params = " AND ".join(it for it, _ in filters), [value for _, values in filters for value in values]
    alike: dict[Indexing, list[StreamRow]] = {}
    for stream in streams:
        alike.setdefault(stream.progress.indexing, []).append(stream)
    ranked = []
    for indexing, rows in alike.items():
        phrases = list(dict.fromkeys(" ".join(indexed_words(term, indexing)) for term in worded))
        ids, records = sorted(row.id for row in rows), sum(row.progress.records for row in rows)
        ranking = Ranking(ids, records, phrases, any_term, condition, params, limit)
        ranked += sql.rank(ranking) if phrases else latest(sql, ranking)
    ranked = sorted(ranked, key=lambda row: (-row[1], row[2]))[:limit]
    return hits(sql, streams, [(key, float(score) if worded else 0.0) for key, score, _ in ranked], terms)


def terms_of(text: str) -> list[str]:
    """Returns the distinct terms of a search text. It refuses a long text, which bounds the cost of a query."""
    if len(text) > QUERY_CHARACTERS_MAX:
        raise Misconfigured(f"The search text is over {QUERY_CHARACTERS_MAX:,} characters. Shorten it.")
    terms = {" ".join(words(term)) or term: term for term in storable(text).split()}
    if sum(len(term.split()) for term in terms) > QUERY_WORDS_MAX:
        raise Misconfigured(f"The search text has over {QUERY_WORDS_MAX} words. Keep those that matter most.")
    return list(terms.values())


def filters_of(
    dialect: Dialect,
    tags: Sequence[str],
    where: Mapping[str, str],
    kind: str | None,
    since_millis: int | None,
    until_millis: int | None,
) -> list[tuple[str, list[Any]]]:
    """Returns a search's filters as conditions on `witness_records r`, each with its parameters."""
    tags = list(dict.fromkeys(map(storable, tags)))
    if len(tags) + len(where) > FILTERS_MAX:
        raise Misconfigured(f"A search takes at most {FILTERS_MAX} tags and metadata filters. Give fewer.")
    filters: list[tuple[str, list[Any]]] = [(dialect.has_tag, [tag]) for tag in tags]
    for key, value in where.items():
        is_scalar = value in ("true", "false", "null") or (NUMBER.fullmatch(value) and math.isfinite(float(value)))
        filters.append((dialect.has_metadata, [storable(key), storable(value), value if is_scalar else None]))
    bounds = {
        "r.kind = ?": kind and storable(kind),
        "r.event_time_millis >= ?": since_millis,
        "r.event_time_millis < ?": until_millis,
    }
    return filters + [(condition, [value]) for condition, value in bounds.items() if value is not None]


def latest(sql: Sql, ranking: Ranking) -> list[tuple[Any, ...]]:
    """Ranks the rows by event time, with the latest first, for a search that has no words."""
    return sql.rows(
        f"""SELECT r.id, coalesce(r.event_time_millis, 0) AS score, r.record_id FROM witness_records r
        WHERE r.stream_id IN ({", ".join(map(str, ranking.stream_ids))}) AND {ranking.condition}
        ORDER BY score DESC, r.record_id LIMIT ?""",
        [*ranking.params, ranking.limit],
    )


def hits(sql: Sql, streams: Sequence[StreamRow], ranked: list[tuple[int, float]], terms: list[str]) -> list[Hit]:
    """Reads the ranked rows, and adds a snippet to each."""
    found, longest_first = dict[int, Hit](), sorted(terms, key=len, reverse=True)
    for stream in streams:
        if scores := {key: score for key, score in ranked if key >> POSITION_BITS == stream.id}:
            for key, record in zip(scores, records_at(sql, stream.id, list(scores)), strict=True):
                text = f"{record.text} {record.more_text}".strip()
                at = first_match(text, longest_first, stream.progress.indexing)
                found[key] = Hit(record, scores[key], snippet(text, at), stream.name)
    return [found[key] for key, _ in ranked]


def first_match(text: str, terms: Sequence[str], indexing: Indexing) -> int:
    """Returns where the first of these terms that the text holds begins, or 0. Words are compared as in the index."""
    indexed = f" {' '.join(indexed_words(text, indexing))} "
    for term in terms:
        if not (phrase := " ".join(indexed_words(term, indexing))) and term in text:
            return text.index(term)
        if phrase and (at := indexed.find(f" {phrase} ")) >= 0:
            word = next(islice(WORD.finditer(folded(text)), indexed.count(" ", 0, at), None))
            # Folding can change a text's length, so this finds the prefix that folds to the word's offset.
            return bisect_left(range(len(text)), word.start(), key=lambda length: len(folded(text[:length])))
    return 0


def snippet(text: str, at: int) -> str:
    """Returns the record's own text around an offset."""
    start = max(0, min(at - SNIPPET_CHARACTERS // 3, len(text) - SNIPPET_CHARACTERS))
    end = start + SNIPPET_CHARACTERS
    return ("…" if start else "") + " ".join(text[start:end].split()) + ("…" if end < len(text) else "")
