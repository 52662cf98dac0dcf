"""Imported once by the fork server, so that each command starts with these already loaded."""

import encodings.idna  # noqa: F401
from importlib import import_module

import httpcore  # noqa: F401
import psycopg  # noqa: F401
import pytest  # noqa: F401
import sqlite_utils  # noqa: F401

import consumer.app.daemon
import consumer.ops.service
import consumer.sources.qilbeedb.source
import consumer.store.postgres.database
import consumer.store.sqlite.database  # noqa: F401
from consumer.config import settings

for command in ("run", "status", "diagnose", "reconcile", "resume", "verify"):
    import_module(f"consumer.cli.{command}")
settings.Ops.model_rebuild()
