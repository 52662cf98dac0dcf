import contextlib
import json
import lzma

import pytest

from tests.migration.make import FIXTURES, SCHEMA
from tests.migration.story import Story


class Replay(Story):
    """The mirror as the old build left it, with its sources and its receiver as they were then."""

    def __init__(self, folder, destination):
        notes = json.loads(lzma.decompress((FIXTURES / f"{destination.kind}.json.xz").read_bytes()))
        super().__init__(folder, destination, notes["made_at"])
        self._requests = iter(notes["requests"])
        self.play()
        for message in notes["received"]:
            self.hook.cache.apply(message)
        contents = lzma.decompress((FIXTURES / f"{destination.kind}.xz").read_bytes())
        if destination.kind == "sqlite":
            destination.path.write_bytes(contents)
        else:
            destination.restore(contents.replace(SCHEMA.encode(), destination.schema.encode()))

    def old(self, *arguments, **options):
        headers = {"authorization": f"Bearer {self.key}", "content-type": "application/json"}
        for target, body in next(self._requests):
            assert self.qilbee.handle("POST", target, headers, body.encode()).status == 200

    def version(self):
        return self.rows("SELECT version FROM witness_schema")[0][0]


@pytest.fixture
def world(tmp_path, destination):
    with contextlib.closing(Replay(tmp_path, destination)) as made:
        yield made
