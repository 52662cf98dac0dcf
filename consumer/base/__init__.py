"""Holds utilities that know nothing of streams: threads, retries, logs, JSON, files and globs."""
