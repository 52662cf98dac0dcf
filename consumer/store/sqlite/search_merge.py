"""Merges a full-text index into one segment, which is the only way in which deleted words leave it.

FTS5's own `optimize` will not do. It holds the write lock to its end. It keeps the deleted words if the index's top
level is empty. And on SQLite 3.40 each call adds a level, until the thousandth leaves the index unreadable.
"""

from collections.abc import Iterator
from typing import NamedTuple

from consumer.store.database import Sql

PAGES_PER_STEP = 200
LEVELS_MAX = 16
STRUCTURE_ID = 10
COOKIE_BYTES = 4


class Level(NamedTuple):
    merging: int  # how many of its segments are being merged into the next level
    segments: int
    stored: bytes


def indexes(sql: Sql) -> list[str]:
    query = "SELECT name FROM sqlite_master WHERE name GLOB 'witness_*' AND sql LIKE 'CREATE VIRTUAL TABLE%fts5%'"
    return [name for (name,) in sql.rows(query)]


def begin(sql: Sql, index: str) -> bool:
    """Takes the first step. Returns whether more are needed."""
    command(sql, index, "usermerge", 2)  # or later steps would wait for more segments
    add_empty_segment(sql, index)
    while sum(level.segments for level in structure(sql, index)[1]) < 2:  # a lone one is never merged
        add_empty_segment(sql, index)
    trim_levels(sql, index)
    return step(sql, index, -PAGES_PER_STEP)


def step(sql: Sql, index: str, pages: int = PAGES_PER_STEP) -> bool:
    """Returns whether more are needed: the merge into the top level is the one that takes in every segment."""
    command(sql, index, "merge", pages)
    return any(level.merging for level in structure(sql, index)[1][-2:])


def command(sql: Sql, index: str, name: str, value: int) -> None:
    sql.run(f"INSERT INTO {index} ({index}, rank) VALUES (?, ?)", [name, value])


def add_empty_segment(sql: Sql, index: str) -> None:
    """No record has the id 0."""
    column = sql.rows(f"PRAGMA table_info({index})")[0][1]
    sql.run(f"INSERT INTO {index} (rowid, {column}) VALUES (0, '0')")
    sql.run(f"INSERT INTO {index} ({index}, rowid, {column}) VALUES ('delete', 0, '0')")
    flush_and_forget(sql)


def flush_and_forget(sql: Sql) -> None:
    """At a savepoint FTS5 writes out what it holds in memory, and after a rollback it reads its structure anew."""
    for statement in ("SAVEPOINT", "ROLLBACK TO", "RELEASE"):
        sql.run(f"{statement} witness_merge")


def trim_levels(sql: Sql, index: str) -> None:
    """Removes only empty levels. Some stay, so that everyday merges of small segments do not reach the large one."""
    head, levels = structure(sql, index)
    kept = list(levels)
    while not kept[-1].segments:
        kept.pop()
    for at in reversed(range(len(kept))):
        if len(kept) > LEVELS_MAX and not kept[at].segments:
            del kept[at]
    if kept != levels and len(kept) < 0x80:  # so that the count is one byte
        block = head[:COOKIE_BYTES] + bytes([len(kept)]) + head[COOKIE_BYTES:] + b"".join(it.stored for it in kept)
        sql.run(f"UPDATE {index}_data SET block = ? WHERE id = {STRUCTURE_ID}", [block])
        flush_and_forget(sql)


def structure(sql: Sql, index: str) -> tuple[bytes, list[Level]]:
    """The head without its count of levels, and the levels, as in https://sqlite.org/fts5.html#structure_record_format"""
    [(block,)] = sql.rows(f"SELECT block FROM {index}_data WHERE id = {STRUCTURE_ID}")
    numbers = varints(block, COOKIE_BYTES)
    (count, after_count), _, (_, start) = next(numbers), next(numbers), next(numbers)
    head, levels = block[:COOKIE_BYTES] + block[after_count:start], []
    for _level in range(count):
        (merging, _), (segments, end) = next(numbers), next(numbers)
        for _number in range(3 * segments):  # its id, its first page and its last
            _, end = next(numbers)
        levels.append(Level(merging, segments, block[start:end]))
        start = end
    return head, levels


def varints(block: bytes, start: int) -> Iterator[tuple[int, int]]:
    """Each with the offset at which it ends."""
    value = 0
    for end, byte in enumerate(block[start:], start + 1):
        value = value << 7 | byte & 0x7F
        if byte < 0x80:
            yield value, end
            value = 0
