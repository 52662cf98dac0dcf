"""Brings a destination to the current format. It all happens in one transaction, so a kill undoes it."""

import contextlib
import logging

from consumer.base.logs import log
from consumer.errors import Misconfigured
from consumer.store import schema, views
from consumer.store.migrations import format1, format2
from consumer.store.migrations.progress import reporting
from consumer.store.migrations.tables import Editor

STEPS = {1: format1.apply, 2: format2.apply}
NEW_TABLES = {1: [table.name for table in format1.TABLES], 2: [table.name for table in format2.NEW_TABLES]}


def migrate(editor: Editor) -> None:
    """Also creates or replaces each view that differs from this build's, such as a new source's."""
    sql, existing, wanted = editor.sql, editor.names(), views.definitions(editor.sql.dialect)
    version = schema.require_known(sql, writing=True) if "witness_schema" in existing else 0
    steps = [number for number in STEPS if number > version]
    if version > 1:
        ours = dict(sql.rows("SELECT name, definition FROM witness_views"))
    else:
        ours = dict.fromkeys(format1.VIEWS if version else ())
    added = [name for number in steps for name in NEW_TABLES[number]] + [name for name in wanted if name not in ours]
    if clashes := sorted(existing.intersection(added)):
        raise Misconfigured(
            f"The mirror needs the name {', '.join(clashes)}, which the destination already uses for something else. "
            "Nothing has changed. Rename that, or give the mirror a schema of its own, and start the worker again."
        )
    with reporting(schema.VERSION) if steps and version else contextlib.nullcontext(lambda _: None) as note:
        for number in steps:
            STEPS[number](editor, note)
            sql.run("UPDATE witness_schema SET version = ?", [number])
        put_views(editor, wanted, ours, existing)
        note("all records are copied and indexed; finishing")
        for table in format2.RETIRED if 2 in steps else ():  # only now does no view of ours depend on it
            sql.run(f"DROP TABLE {table}")
    if steps and version:
        log(logging.INFO, "migrated", f"Migrated the mirror from format {version} to {schema.VERSION}.")


def put_views(editor: Editor, wanted: dict[str, str], ours: dict[str, str | None], existing: set[str]) -> None:
    sql = editor.sql
    for name, query in wanted.items():
        if name not in existing or ours.get(name) != query:
            editor.put_view(name, query)
            sql.run("DELETE FROM witness_views WHERE name = ?", [name])
            sql.insert("witness_views", ("name", "definition"), [(name, query)])
        if name not in ours:  # for whoever may read the view that it is the twin of, or else every view
            twin, older = name.removeprefix(views.UNCHECKED), sorted(existing.intersection(ours))
            editor.copy_grants(name, [twin] if twin in older else older)
