"""With TEST_SQLITE_DEFENSIVE set, importing this opens every connection in SQLite's defensive mode, as Apple's does.

It needs Python 3.12 or later.
"""

import os
import sqlite3


def connect(*arguments, real=sqlite3.connect, **options):
    connection = real(*arguments, **options)
    connection.setconfig(sqlite3.SQLITE_DBCONFIG_DEFENSIVE)
    return connection


if os.environ.get("TEST_SQLITE_DEFENSIVE"):
    sqlite3.connect = connect
