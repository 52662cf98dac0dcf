"""The destination: one store, written once over the thin port in `database`."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from consumer.base.location import is_postgres
from consumer.errors import Misconfigured
from consumer.store.database import Database

if TYPE_CHECKING:  # a reader needs no config
    from consumer.config import Config

Access = Literal["read", "check", "write", "create", "edit"]


def database_of(config: "Config", access: Access) -> Database:
    return open_database(config.destination_url(), access, config.destination.schema_name)


def open_database(url: str, access: Access, schema: str | None = None) -> Database:
    """Only "create" makes or migrates the schema. "check" is "read", but fails where PostgreSQL would refuse "create".

    "edit" opens whatever is there, for `Database.edit`. Each driver is imported only when it is used.
    """
    if not is_postgres(url):
        from consumer.store.sqlite.database import Sqlite
        from consumer.store.sqlite.mounts import require_local

        if schema:
            raise Misconfigured("destination.schema is for PostgreSQL only. Remove it.")
        if access != "read":
            require_local(Path(url))
        return Sqlite(url, "read" if access == "check" else access)
    try:
        from consumer.store.postgres.database import Postgres
    except ImportError:
        raise Misconfigured(
            "A PostgreSQL destination needs the postgres extra. In the project's folder, run: pip install '.[postgres]'"
        ) from None
    return Postgres(url, access, schema)
