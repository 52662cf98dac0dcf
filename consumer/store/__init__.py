"""Opens the destination. The store is written once, over the interfaces in `database`, for SQLite and PostgreSQL."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from consumer.base.files import is_postgres
from consumer.errors import Misconfigured
from consumer.store.database import Database

if TYPE_CHECKING:  # A reader does not need to load the config.
    from consumer.config import Config

Access = Literal["read", "check", "write", "create", "edit"]


def database_of(config: "Config", access: Access) -> Database:
    """Opens the config's destination for a command."""
    use_mirror_for_temporary_files(url := config.destination_url())
    return open_database(url, access, config.destination.schema_name)


def use_mirror_for_temporary_files(url: str) -> None:
    """Has SQLite use the mirror's folder for sorts and large statements, since no other folder may be writable.

    This changes SQLite for the whole process, so only a command may call it, and never `Worker` or a reader. SQLite
    refuses a folder that it cannot write, and then keeps its default.
    """
    if not is_postgres(url):
        import sqlite3

        with contextlib.closing(sqlite3.connect(":memory:")) as db, contextlib.suppress(sqlite3.Error, UnicodeError):
            db.execute("PRAGMA temp_store_directory = '{}'".format(str(Path(url).resolve().parent).replace("'", "''")))


def open_database(url: str, access: Access, schema: str | None = None) -> Database:
    """Opens the database at this URL or path, and imports only the driver that it needs.

    "read" and "write" need a mirror of the current format. "create" makes or migrates the schema first. "check" reads,
    but fails wherever "create" would be refused. "edit" opens whatever is there, for `Database.edit`.
    """
    if not is_postgres(url):
        from consumer.store.sqlite.database import Sqlite

        if schema:
            raise Misconfigured("destination.schema is for PostgreSQL only. Remove it.")
        return Sqlite(url, access)
    try:
        from consumer.store.postgres.database import Postgres
    except ImportError:
        raise Misconfigured(
            "A PostgreSQL destination needs the postgres extra. In the project's folder, run: pip install '.[postgres]'"
        ) from None
    return Postgres(url, access, schema)
