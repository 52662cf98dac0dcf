"""Creates a mirror, or brings one to the current format. It all happens in one transaction, so a kill undoes it."""

from consumer.errors import Misconfigured
from consumer.store import schema, views
from consumer.store.migrations.tables import TABLES, Editor, add_missing

FORMAT1_VIEWS = ("memories", "refreshes", "coverage_gaps", "stream_status")


def require_free_names(editor: Editor) -> tuple[int, dict[str, str | None]]:
    """Raises if a user's table or view has a name that a migration needs. It only reads, so `doctor` calls it too.

    Returns the stored format, and the definitions of the views that are ours.
    """
    sql, existing = editor.sql, editor.names()
    version = schema.require_known(sql, writing=True) if "witness_schema" in existing else 0
    if version > 1:
        ours = dict(sql.rows("SELECT name, definition FROM witness_views"))
    else:
        ours = dict.fromkeys(FORMAT1_VIEWS if version else ())
    tables = {it.name for it in TABLES if it.since > version}
    if clashes := sorted(existing & (tables | (views.names() - ours.keys()))):
        raise Misconfigured(
            f"The mirror needs the name {', '.join(clashes)}, which the destination already uses for something else. "
            "Nothing has changed. Rename that, or give the mirror a schema of its own, and start the worker again."
        )
    return version, ours


def migrate(editor: Editor) -> None:
    """Creates or upgrades the tables, and then each view that differs from this build's, such as a new source's."""
    version, ours = require_free_names(editor)
    if 0 < version < schema.VERSION:
        from consumer.store.migrations.from_format2 import upgrade  # Only an older mirror needs it.

        return upgrade(editor, version, lambda: put_views(editor, ours))
    if not version:
        editor.initialise()
        add_missing(editor)
        editor.create_search_index()
        editor.track_deleted_text()
        editor.sql.run("INSERT INTO witness_schema (version) VALUES (?)", [schema.VERSION])
    put_views(editor, ours)


def put_views(editor: Editor, ours: dict[str, str | None]) -> None:
    """Makes the views equal to this build's. `ours` has the definition of each that we made earlier, if it is known."""
    sql, existing = editor.sql, editor.names()
    for name, query in views.definitions(sql.dialect).items():
        if name not in existing or ours.get(name) != query:
            editor.put_view(name, query)
            sql.run("DELETE FROM witness_views WHERE name = ?", [name])
            sql.insert("witness_views", ("name", "definition"), [(name, query)])
        if name not in ours:  # A new view is for whoever may read its checked twin, or else every older view.
            twin, older = name.removeprefix(views.UNCHECKED), sorted(existing.intersection(ours))
            editor.copy_grants(name, [twin] if twin in older else older)
