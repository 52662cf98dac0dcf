"""Clears deleted text from the search index, the WAL and the pages' gaps.

The transaction that deletes text also sets `witness_erasure.unerased`, so the duty outlasts any process.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from consumer.store.database import Database, Sql
from consumer.store.sqlite import search_merge

T = TypeVar("T")
NOTE_DUTY = "UPDATE witness_erasure SET unerased = random() | 1"  # a new value each time; 0 is "nothing owed"
TRIGGERS = [
    f"""CREATE TEMP TRIGGER IF NOT EXISTS witness_erase_{number} AFTER {change} ON witness_displaced
    WHEN old.record IS NOT NULL BEGIN {NOTE_DUTY}; END"""
    for number, change in enumerate(("DELETE", "UPDATE OF record"))
]
PAGES_PER_STEP = 8192
REST_FACTOR = 120  # times as long as the work took, which keeps it under 1% of the writer's time
SECONDS_PER_RECORD = 3e-6  # about what a round takes
SMALL_RECORDS = 12_000
SMALL_REST_SECONDS_MAX = 6
REST_SECONDS_MAX = 1800


def record_count(sql: Sql) -> float:
    [(records,)] = sql.rows("SELECT total(json_extract(progress, '$.records')) FROM witness_streams")
    return float(records)


def is_resting(records: float, rest_max: float, erased_at_millis: int, erase_at_millis: int | None) -> bool:
    """The mirror may have grown since the last round, so its size sets the rest too."""
    by_size = erased_at_millis / 1000 + min(rest_max, REST_FACTOR * SECONDS_PER_RECORD * records)
    ends = ((erase_at_millis or 0) / 1000, by_size)
    return any(0 < end - time.time() <= rest_max for end in ends)  # any longer, and the clock has stepped


class Eraser:
    def __init__(self, database: Database, clear: Callable[[range], bool]) -> None:
        self._database, self._clear = database, clear
        self._duty: object = 0  # the last for which the indexes were merged
        self._page = 0  # how far that round has cleared the file, if a reader has held it up
        self._seconds = 0.0  # of work in this round

    def steps(self, *, now: bool) -> Iterator[bool]:
        """One round, if it is owed, and either due or wanted `now`. See `Database.erase`."""
        with self._database.read() as sql:
            [(duty, *times)] = sql.rows("SELECT unerased, erased_at_millis, erase_at_millis FROM witness_erasure")
            if duty == 0:
                return
            records, indexes = record_count(sql), search_merge.indexes(sql)
        rest_max = SMALL_REST_SECONDS_MAX if records <= SMALL_RECORDS else REST_SECONDS_MAX
        if not now and is_resting(records, rest_max, *times):
            return
        if duty != self._duty and (now or not self._page):
            for index in indexes:
                step = partial(search_merge.begin, index=index)
                while self._timed(partial(self._write, step)):
                    step = partial(search_merge.step, index=index)
                    yield False
            self._duty, self._page = duty, 0
        with self._database.read() as sql:
            [(pages,)] = sql.rows("PRAGMA page_count")
        while self._timed(partial(self._clear, range(self._page, self._page + PAGES_PER_STEP))):
            self._page += PAGES_PER_STEP
            if self._page >= pages:
                self._rest(min(rest_max, REST_FACTOR * self._seconds), done=self._duty)
                self._page, self._seconds = 0, 0
                yield True
                return
            yield False
        self._rest(SMALL_REST_SECONDS_MAX, done=0)
        yield False

    def finish_if_small(self) -> None:
        """For a process that is leaving, which a large index would hold up."""
        with self._database.read() as sql:
            small = record_count(sql) <= SMALL_RECORDS
        for _ in self.steps(now=True) if small else ():
            pass

    def _rest(self, seconds: float, done: object) -> None:
        """A duty that came during the round stays."""
        statement = """UPDATE witness_erasure SET unerased = iif(unerased IS ?, 0, unerased),
            erased_at_millis = iif(?, ?, erased_at_millis), erase_at_millis = ?"""
        now = int(time.time() * 1000)
        self._write(lambda sql: sql.run(statement, [done, done, now, now + int(seconds * 1000)]))

    def _write(self, work: Callable[[Sql], T]) -> T:
        with self._database.write() as sql:
            return work(sql)

    def _timed(self, job: Callable[[], bool]) -> bool:
        started = time.monotonic()
        try:
            return job()
        finally:
            self._seconds += time.monotonic() - started
