"""The loop: diagnose, page, apply, commit. Any error ends it, and `supervise` starts it again from the top.

After the diagnose the stages overlap: while one page is applied, later ones are fetched and earlier ones committed.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any

from consumer.base.runtime import forever, race
from consumer.engine.load import continue_backfill, handler_is_behind, index_is_behind, load, reindex
from consumer.engine.stream import Stream
from consumer.engine.verify import verify_after_scan
from consumer.ports import Feed


async def follow(stream: Stream, *, once: bool) -> None:
    """Runs stage 1, diagnose, and then the others.

    Nothing is fetched until the server has confirmed the stored witness.
    """
    open_feed = await stream.diagnose()
    if index_is_behind(stream) or handler_is_behind(stream) or not stream.progress.loaded:
        await reindex(stream)
        await continue_backfill(stream)
        await load(stream)
        open_feed = await stream.diagnose()
    if once and stream.progress.verify_due:  # The mirror must keep following until the verify is done.
        await race(verify_after_scan(stream), *stages(stream, open_feed(stream, once=False)))
        await stream.reread()
        open_feed = await stream.diagnose()
    verifying = [verify_beside(stream)] if stream.progress.verify_due else []
    await race(*stages(stream, open_feed(stream, once=once)), *verifying)


def stages(stream: Stream, feed: Feed) -> list[Coroutine[Any, Any, None]]:
    """Returns stages 2 to 4. In stage 2, page, the feed fetches ahead and confirms each page's history."""
    return [feed.run(), apply(stream, feed), commit(stream)]


async def apply(stream: Stream, feed: Feed) -> None:
    """Runs stage 3, apply. The records, the handler's writes and the new witness share one transaction."""
    while pages := await feed.confirmed():
        await stream.apply(pages, feed)
        await feed.committed()


async def commit(stream: Stream) -> None:
    """Runs stage 4, commit. It moves the server's checkpoint, if there is one, up to the stored witness."""
    while True:
        await asyncio.sleep(stream.pace.seconds_of_gap())
        while not stream.commit_due():
            await stream.changed.until(stream.commit_due, stream.pace.seconds_to_token() or None)
        await stream.commit()


async def commit_on_leaving(stream: Stream) -> None:
    """Makes one last commit before the stream stops."""
    await stream.reread()
    if stream.progress.loaded and stream.uncommitted():
        if stream.commit_unanswered:
            await stream.diagnose()
        await stream.commit()


async def verify_beside(stream: Stream) -> None:
    """Runs the verify that is due, and then waits, since returning would end the other stages."""
    await verify_after_scan(stream)
    await forever()
