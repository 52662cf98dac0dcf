"""Tells a PostgreSQL destination from the path of a SQLite file."""

import os
import re
from pathlib import Path

POSTGRES = re.compile(r"^postgres(ql)?://|(^|\s)(host|hostaddr|port|dbname|user|password|service)\s*=", re.IGNORECASE)
VARIABLE = re.compile(r"\$[{(A-Za-z_]|^%\w+%|\{\{")
OTHER_SYNTAX = re.compile(r"://|password=|\0|^(postgres(ql)?|sqlite3?|file|jdbc):", re.IGNORECASE)


def is_postgres(url: str) -> bool:
    """A URL, or libpq's `host=db dbname=shop`."""
    return bool(POSTGRES.search(url))


def mistake_in(url: str) -> str | None:
    """Any text would do as a file's name, so what was meant as something else is refused. It is never quoted."""
    if is_postgres(url):
        return None
    if VARIABLE.search(url):
        return (
            "The destination names a variable, and the config does not expand those. "
            "Set $CONSUMER_DESTINATION__URL to its value, or use destination.url_file."
        )
    if OTHER_SYNTAX.search(url):
        return "The destination must be the path of a SQLite file, a postgresql:// URL, or libpq's host=... dbname=..."
    if os.path.expanduser(Path(url)).startswith("~"):
        return "The destination starts with a home folder that does not exist. Start it with ~/ or give the whole path."
    return None
