"""Handlers for the tests."""

import textwrap

COUNTING = """
    db.execute("CREATE TABLE IF NOT EXISTS counted (event_id TEXT PRIMARY KEY, times INTEGER)")
    for change in batch.changes:
        db.execute(
            "INSERT INTO counted VALUES (?, 1) ON CONFLICT (event_id) DO UPDATE SET times = counted.times + 1",
            [change.id],
        )
"""
NOTING = """
    db.execute("CREATE TABLE IF NOT EXISTS noted (batch TEXT, record_id TEXT, what TEXT)")
    seen = [(put.record_id, "put") for put in batch.puts] + [(r.record_id, r.reason) for r in batch.removals]
    for record_id, what in seen:
        db.execute("INSERT INTO noted VALUES (?, ?, ?)", [batch.reason, record_id, what])
"""


def use_handler(world, *bodies):
    """Writes `apply(batch, db)` beside the config, and names it there."""
    body = "\n".join(textwrap.indent(textwrap.dedent(part), "    ") for part in bodies)
    header = "import contextlib, os, sys, time\n\ndef apply(batch, db):\n"
    (world.folder / "shop.py").write_text(header + body)
    for stale in world.folder.glob("__pycache__/*"):
        stale.unlink()
    world.stream["handler"] = "shop:apply"
