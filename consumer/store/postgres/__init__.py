"""Keeps the mirror in PostgreSQL."""
