"""Imported once by the fork server, so that each command starts with these already loaded."""

import httpcore  # noqa: F401
import psycopg  # noqa: F401
import pytest  # noqa: F401

import consumer.cli
import consumer.daemon
import consumer.ops.service
import consumer.sources.qilbeedb.source
import consumer.store.sqlite  # noqa: F401
