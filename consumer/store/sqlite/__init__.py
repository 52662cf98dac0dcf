"""Keeps the mirror in a SQLite file."""
