"""The destination on SQLite."""
