"""Whether this role could run a worker, found out before any stream starts."""

from consumer.errors import Misconfigured
from consumer.store import schema
from consumer.store.database import Sql
from consumer.store.migrations import migrate
from consumer.store.postgres.editor import PostgresEditor

TABLES = """SELECT relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = ? AND relkind = 'r' AND relname = ANY(?) AND NOT ({}) ORDER BY 1"""
MAY_WRITE = " AND ".join(f"has_table_privilege(c.oid, '{it}')" for it in ("SELECT", "INSERT", "UPDATE", "DELETE"))
MAY_ALTER = "pg_has_role(relowner, 'USAGE') AND has_schema_privilege(n.oid, 'CREATE')"


def require_writable(sql: Sql, schema_name: str) -> None:
    require(sql, schema_name, MAY_WRITE, "write")


def try_migration(sql: Sql, schema_name: str) -> None:
    """Makes what `run` would make, and takes it back. Moving an older format's rows would lock its worker out."""
    editor = PostgresEditor(sql, schema_name)
    if "witness_schema" in editor.names() and schema.require_known(sql) < schema.VERSION:
        require(sql, schema_name, MAY_ALTER, "migrate")
        return
    sql.run("SAVEPOINT trial")
    migrate(editor)
    sql.run("ROLLBACK TO SAVEPOINT trial")


def require(sql: Sql, schema_name: str, condition: str, verb: str) -> None:
    if refused := sql.rows(TABLES.format(condition), [schema_name, list(schema.TABLES)]):
        raise Misconfigured(
            f"This PostgreSQL user may not {verb} {schema_name}.{refused[0][0]}. "
            "Connect as the owner of the schema and its tables."
        )
