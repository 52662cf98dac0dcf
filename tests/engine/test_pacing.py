"""How often the server's checkpoint is committed, on the simulation's clock."""

import asyncio
from itertools import pairwise

from tests.simulation.qilbee_world import QilbeeWorld


class Paced(QilbeeWorld):
    """A healthy server that takes `count` writes every `gap` seconds, for five minutes."""

    def __init__(self, count, gap, **settings):
        super().__init__(1)
        self.calm()
        self.latency, self.closes_connections, self.busy_share, self.receiver = 0.001, False, 0, None
        stream = self.config.streams[self.name].model_dump(exclude_unset=True) | {"page_size": 50} | settings
        self.configure(self.qilbee.key, stream)
        self._count, self._gap, self.commits, self.writes = count, gap, [], []

    def serve(self, url, request):
        if request.route == "commit" and self.writes:
            self.commits.append(self.loop.time())
        return super().serve(url, request)

    async def _story(self):
        worker = self.start_worker()
        await asyncio.sleep(60)
        for _ in range(int(300 / self._gap)):
            self.writes.append(self.loop.time())
            for _ in range(self._count):
                self.source.update(self._record) if self.writes[1:] else setattr(self, "_record", self.source.create())
            await asyncio.sleep(self._gap)
        await asyncio.sleep(2)
        self.stop_worker()
        await asyncio.wait([worker.task])
        assert self.source.checkpoint(self.name)["cursor"] == self.source.cursor(), "it left without a commit"


def paced(count, gap, **settings):
    world = Paced(count, gap, **settings)
    world.run()
    return world


def test_two_writes_a_second_are_committed_once_in_ten_seconds_after_the_five_saved_up():
    assert 33 <= len(paced(1, 0.5).commits) <= 36


def test_a_lone_write_is_committed_at_once():
    world = paced(1, 15)
    assert max(commit - write for write, commit in zip(world.writes, world.commits, strict=True)) < 1.5


def test_a_full_page_does_not_wait_for_the_ten_seconds():
    commits = paced(6, 2, page_size=5).commits
    assert len(commits) >= 145 and min(later - earlier for earlier, later in pairwise(commits[:-1])) > 0.95


def test_a_stated_commit_seconds_is_the_only_limit():
    assert 95 <= len(paced(1, 0.5, commit_seconds=3).commits) <= 103
