"""The least that a source needs. Its "server" is a file with a list of [id, text] writes; a null text deletes."""

import asyncio
import hashlib
import json
import time
from typing import Literal

from consumer.base.runtime import forever
from consumer.config import BaseStream, values
from consumer.errors import Diverged, Halt
from consumer.model import Reading, Record, Removal, ScanPage, Step, Verdict
from consumer.ports import Column, Diagnosis, Feed, Source, View
from consumer.reasons import Reason
from consumer.registry import Descriptor


class ToyStream(BaseStream):
    source: Literal["toy"]
    log_file: values.File


def witness_of(writes):
    return f"{len(writes)} {hashlib.sha256(json.dumps(writes).encode()).hexdigest()}"


def since(witness, writes):
    """None if the writes do not begin with those that the witness covers."""
    count = int(witness.split()[0])
    return writes[count:] if witness_of(writes[:count]) == witness else None


def records_of(writes):
    return [Record(key, 1, json.dumps([key, text]), text=text) for key, text in sorted(dict(writes).items()) if text]


class Toy(Source):
    kind = "toy"

    def __init__(self, settings, endpoint, key, network):
        self.server, self.binding, self.key, self._file = endpoint.origin, settings.binding, key, settings.log_file

    def writes(self):
        return json.loads(self._file.read_text())

    async def diagnose(self, point):
        if point.witness and not await self.holds(point.witness):
            raise Halt(Reason.HISTORY_INCOMPATIBLE, "The log was rewritten.")
        return Diagnosis(Verdict(), lambda follower, once: ToyFeed(self, point.witness, follower, once))

    async def scan(self, resume):
        writes = self.writes()
        if resume is None:
            yield ScanPage(witness_of(writes), "start")
        yield ScanPage(witness_of(writes), None, records_of(writes), complete=True)

    def parse(self, text):
        return records_of([json.loads(text)])[0]

    async def holds(self, witness):
        return since(witness, self.writes()) is not None

    async def read(self, ids):
        writes = self.writes()
        records = {it.record_id: it for it in records_of(writes)}
        return Reading({key: records.get(key) for key in ids}, witness_of(writes), await self.now_millis())

    async def named_since(self, witness):
        writes = self.writes()
        yield [key for key, _ in since(witness, writes)], witness_of(writes)

    async def includes(self, witness, goal):
        return int(witness.split()[0]) >= int(goal.split()[0]) and await self.holds(witness)

    async def describe(self, point, trail):
        return {}

    async def now_millis(self):
        return int(time.time() * 1000)


class ToyFeed(Feed):
    def __init__(self, source, witness, follower, once):
        self._source, self._witness, self._follower, self._once = source, witness, follower, once

    async def run(self):
        await forever()

    async def confirmed(self):
        while (new := since(self._witness, writes := self._source.writes())) == []:
            self._follower.caught_up(self._follower.now_millis())
            self._follower.diagnosed(Verdict(idle=True))
            if self._once:
                return None
            await asyncio.sleep(0.05)
        if new is None:
            raise Diverged("The log was rewritten.")
        self._witness = witness_of(writes)
        removals = [Removal(key, "deleted") for key, text in dict(new).items() if text is None]
        return lambda mirror: Step(self._witness, records_of(new), removals)


class ToyDescriptor(Descriptor):
    view = View("toys", [Column("record_id"), Column("content", field="text")])
    complete_listing = True

    def settings(self):
        return ToyStream

    def factory(self):
        return Toy


DESCRIPTOR = ToyDescriptor()
