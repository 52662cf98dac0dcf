"""The destination on PostgreSQL."""
