"""Jobs that exist only while there is work. A waiting task takes over 2 KB, and a worker has thousands of streams."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, NoReturn

from consumer.base.runtime import Condition

Jobs = Callable[[], Iterable[Coroutine[Any, Any, None]]]


async def on_demand(signal: Condition, needed: Callable[[], object], jobs: Jobs) -> NoReturn:
    """The jobs end only by raising. They are cancelled at a moment when they are not `needed`, and made again later."""
    while True:
        await signal.until(needed)
        await while_needed(signal, needed, jobs)


async def while_needed(signal: Condition, needed: Callable[[], object], jobs: Jobs) -> None:
    tasks, ended = [asyncio.ensure_future(job) for job in jobs()], list["asyncio.Task[None]"]()

    def note(task: "asyncio.Task[None]") -> None:
        if not task.cancelled():
            ended.append(task)
            signal.notify()

    for task in tasks:
        task.add_done_callback(note)
    try:
        await signal.until(lambda: ended or not needed())
    finally:  # with no `await` since the check, so that none has taken up new work
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    if ended:
        ended[0].result()
