"""Utilities that know nothing of streams: threads, retries, logs, text, files and secrets."""
