import contextlib
import json
import lzma

import pytest

from tests.migration.make import SCHEMA, WRITES
from tests.migration.story import Format2Story, Story


class Replay(Story):
    """The mirror as the old build left it, with its sources and its receiver as they were then."""

    def __init__(self, folder, destination):
        notes = json.loads(lzma.decompress((self.fixtures / f"{destination.kind}.json.xz").read_bytes()))
        super().__init__(folder, destination, notes["made_at"])
        self._requests = iter(notes["requests"])
        self.play()
        for message in notes["received"]:
            self.hook.cache.apply(message)
        contents = lzma.decompress((self.fixtures / f"{destination.kind}.xz").read_bytes())
        if destination.kind == "sqlite":
            destination.path.write_bytes(contents)
        else:
            destination.restore(contents.replace(SCHEMA.encode(), destination.schema.encode()))

    def old(self, *arguments, **options):
        for target, body in next(self._requests):
            is_write = target.endswith(WRITES)
            key = self.writer_key if is_write else self.key
            headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
            assert self.qilbee.handle("POST", target, headers, body.encode()).status < 300
            self.random.step += is_write

    def version(self):
        return self.rows("SELECT version FROM witness_schema")[0][0]


class Format2Replay(Replay, Format2Story):
    pass


@pytest.fixture
def world(tmp_path, destination):
    with contextlib.closing(Replay(tmp_path, destination)) as made:
        yield made
