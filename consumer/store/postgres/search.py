"""Search on PostgreSQL.

It uses a GIN index over each record's words as we split them, in place of a tsvector. So it needs no extension, has no
limit on a body's size, and finds what SQLite finds.
"""

from typing import Any

from consumer.store.database import Ranking

WORD_CHARACTERS_MAX = 200  # an index entry must fit a third of a page
WORDS = "string_to_array(btrim(search_text), ' ')"
INDEXED = "search_text <> ''"
SCANNED_RECORDS_MAX = 5000  # reading this few beats an index that holds every stream's words


def padded(found: list[str]) -> str:
    """With a space at each end, so that a phrase is found by a plain search for its text."""
    if found and len(max(found, key=len)) > WORD_CHARACTERS_MAX:
        found = [word[:WORD_CHARACTERS_MAX] for word in found]
    return f" {' '.join(found)} " if found else ""


def ranked(ranking: Ranking) -> tuple[str, list[Any]]:
    """The query for `Sql.rank`. The score is BM25, with a fixed guess at the usual length of a record."""
    phrases = [padded(phrase.split()) for phrase in ranking.phrases]
    numbers, all_words = range(len(phrases)), "".join(phrases).split()
    counts = ", ".join(
        f"(octet_length(search_text) - octet_length(replace(search_text, ?, ' '))) / {size - 1} AS n{number}"
        for number, size in enumerate(len(phrase.encode()) for phrase in phrases)
    )
    by_index = ranking.records > SCANNED_RECORDS_MAX
    words = f"AND {INDEXED} AND {WORDS} {'&&' if ranking.any_term else '@>'} ?::text[]" if by_index else ""
    # `+ 0` keeps the planner to the one index. OFFSET keeps it from counting again at each use of a count.
    found = f"""SELECT id, record_id, octet_length(search_text) / 400.0::float8 + 0.3 AS size, {counts}
        FROM witness_records r WHERE stream_id {"+ 0" if by_index else ""} = ANY(?) {words} AND {ranking.condition}
        OFFSET 0"""
    matches = (" OR " if ranking.any_term else " AND ").join(f"n{number} > 0" for number in numbers)
    weights = [rarity(number, ranking.records) if ranking.any_term and len(phrases) > 1 else "1" for number in numbers]
    score = " + ".join(f"{weight} * n{number} / (n{number} + size)" for number, weight in enumerate(weights))
    query = f"""WITH found AS ({found})
        SELECT id, {score} AS score, record_id FROM found WHERE {matches} ORDER BY score DESC, record_id LIMIT ?"""
    return query, [*phrases, ranking.stream_ids, *([all_words] if by_index else []), *ranking.params, ranking.limit]


def rarity(number: int, records: int) -> str:
    return f"(SELECT ln({records + 1} / (count(*) + 0.5))::float8 FROM found WHERE n{number} > 0)"
