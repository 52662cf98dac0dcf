"""The loop: diagnose, page, apply, commit. Any error ends it, and `supervise` starts it again."""

import asyncio

from consumer.base.runtime import forever, monotonic, race
from consumer.engine.jobs.verify import verify_once
from consumer.engine.load import load
from consumer.engine.stream import Stream


async def follow(stream: Stream, *, once: bool) -> None:
    await stream.diagnose()
    if not stream.progress.loaded:
        await load(stream)
        await stream.diagnose()
    if once and stream.progress.verify_due:  # verify compares with a mirror that keeps up
        await race(verify_once(stream), apply_pages(stream, once=False), commit_regularly(stream))
        await stream.reread()
        await stream.diagnose()
    await race(apply_pages(stream, once=once), commit_regularly(stream), verify_if_due(stream))


async def apply_pages(stream: Stream, *, once: bool) -> None:
    """The feed fetches each page, reads its records and diagnoses again, ahead of this loop."""
    feed = stream.source.feed(stream.progress.point, stream, once=once)

    async def apply() -> None:
        while pages := await feed.confirmed():
            await stream.apply(pages)

    await race(feed.run(), apply())


async def commit_regularly(stream: Stream) -> None:
    while True:
        await asyncio.sleep(stream.next_commit_at - monotonic())
        await stream.changed.until(lambda: stream.source.uncommitted(stream.progress.point))
        await stream.commit()


async def commit_on_leaving(stream: Stream) -> None:
    await stream.reread()
    if stream.progress.loaded and stream.source.uncommitted(stream.progress.point):
        await stream.diagnose()  # a commit may have been cut off in flight
        await stream.commit()


async def verify_if_due(stream: Stream) -> None:
    if stream.progress.verify_due:
        await verify_once(stream)
    await forever()
