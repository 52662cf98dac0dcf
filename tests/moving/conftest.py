import contextlib
import sqlite3

import psycopg
import pytest

from tests.effects.conftest import add_hook, hook  # noqa: F401
from tests.sinks.conftest import cache  # noqa: F401
from tests.support.destinations import PostgresSchema, SqliteFile


class Mover:
    """Moves a world's mirror to the other kind of database."""

    def __init__(self, world, target):
        self.world, self.source, self.target = world, world.destination, target
        schema = ["--schema", target.schema] if target.kind == "postgres" else []
        self.command = ["move", "--to", target.url, *schema]

    def run(self, *more, **options):
        return self.world.run(*self.command, *more, **options)

    def use(self, place):
        self.world.destination, self.world.config["destination"] = place, dict(place.settings)

    def refusal(self, place, query="SELECT count(*) FROM memories WHERE stream = 'none'"):
        """What a plain SQL reader is told."""
        with pytest.raises((sqlite3.Error, psycopg.Error)) as raised:
            place.rows(query)
        return str(raised.value)


@pytest.fixture
def mover(world, cluster):
    if world.destination.kind == "postgres":
        yield Mover(world, SqliteFile(world.folder))
    else:
        with contextlib.closing(PostgresSchema(cluster)) as target:
            yield Mover(world, target)
