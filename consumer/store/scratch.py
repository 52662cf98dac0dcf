"""A set of ids that may be too large for memory."""

import json
import sqlite3
import weakref
from collections.abc import Collection
from functools import cached_property


class IdSet:
    """Costs nothing until it is used."""

    @cached_property
    def _db(self) -> sqlite3.Connection:
        db = sqlite3.connect("", check_same_thread=False)  # a private file, deleted on closing
        db.execute("CREATE TABLE ids (id TEXT PRIMARY KEY) WITHOUT ROWID")
        weakref.finalize(self, db.close)
        return db

    def add(self, ids: list[str]) -> None:
        if ids:
            self._db.execute("INSERT OR IGNORE INTO ids SELECT value FROM json_each(?)", [json.dumps(ids)])

    def has_any(self, ids: Collection[str]) -> bool:
        query = "SELECT 1 FROM ids WHERE id IN (SELECT value FROM json_each(?))"
        return self._db.execute(query, [json.dumps(list(ids))]).fetchone() is not None
