"""Checks a stream from outside, beside a daemon or not, and changes nothing."""

from typing import Any, NamedTuple

from consumer.engine.stream import Stream
from consumer.errors import Blocked, Halt, Waiting
from consumer.reasons import Reason, State, next_step
from consumer.store import coverage, history
from consumer.store.streams import Halted, StreamRow

TRIES = 10
SOUND = "The server's history holds everything that the mirror has seen."
NEEDS_RECONCILE = "The mirror's content may be wrong even if its positions agree, so only `reconcile` clears this halt."


async def find_halt(stream: Stream) -> Halt | None:
    """The halt that a diagnose of the stored witness finds now, if any.

    Raises `Blocked` or `Waiting` if it cannot get that far.
    """
    await stream.stored()
    for _ in range(TRIES):
        stream.require_binding()
        point = stream.progress.point
        try:
            await stream.source.diagnose(point)
            return None
        except Halt as halt:
            found = halt
        await stream.stored()
        if stream.progress.point == point:  # or a daemon's commit has overtaken what we read
            break
    return found


async def require_healthy(stream: Stream) -> None:
    row = await stream.stored()
    if halt := stream.progress.halt:
        raise Halt(halt.reason, halt.message)
    if row.state == State.BLOCKED:
        raise Blocked(Reason(row.report.reason or ""), row.report.message or "")
    if found := await find_halt(stream):
        raise found


class Conclusion(NamedTuple):
    reason: str | None
    verdict: str
    next: str | None = None  # if not the reason's usual one


async def diagnosis(stream: Stream) -> dict[str, Any]:
    """Both sides' positions, the verdict in plain words, and the next command."""
    row, name = await stream.stored(), stream.name
    stored = stream.progress.halt
    found, reachable = await find_obstacle(stream, row)
    reason, verdict, step = conclude(stream, stored, found)
    halted, blocked = stored or isinstance(found, Halt), isinstance(found, Blocked)
    trail, gaps = await stream.destination.read(lambda sql: (history.trail(sql, row.id), coverage.gaps(sql, row.id)))
    return {
        "stream": name,
        "source": stream.source.kind,
        "state": State.HALTED if halted else State.BLOCKED if blocked else row.state,
        "reason": reason,
        "verdict": verdict,
        "halt": stored and stored.message,
        "next": step or (reason and next_step(name, reason).removeprefix(f"run `consumer diagnose {name}`, then ")),
        **(await stream.source.describe(stream.progress.point, trail) if reachable else {}),
        "coverage_gaps": [gap.as_json() for gap in gaps],
        "limits": list(stream.descriptor.limits),
    }


async def find_obstacle(stream: Stream, row: StreamRow) -> tuple[Halt | Blocked | Waiting | None, bool]:
    """What would stop a worker now, and whether the server lets us ask for its positions."""
    found: Halt | Waiting | None
    try:
        found = await find_halt(stream)
    except Blocked as blocked:
        return blocked, False
    except Waiting as waiting:
        found = waiting
    if row.state == State.BLOCKED and row.report.reason == Reason.HANDLER_MISSING and not isinstance(found, Halt):
        return Blocked(Reason.HANDLER_MISSING, f"The worker lacks the handler {stream.progress.handler}."), True
    return found, True


def conclude(stream: Stream, stored: Halted | None, found: Halt | Blocked | Waiting | None) -> Conclusion:
    """The first match wins."""
    if (scan := stream.progress.scan) and scan.purpose == "reconcile":
        return Conclusion(Reason.RECONCILING, "A reconcile has begun and not finished.")
    if isinstance(found, Halt | Blocked):
        return Conclusion(found.reason, found.message)
    if stored and stored.needs_reconcile:
        return Conclusion(stored.reason, NEEDS_RECONCILE)
    if stored:
        return Conclusion(stored.reason, f"{SOUND} The stream is still halted.", f"run `consumer resume {stream.name}`")
    if found:
        return Conclusion(None, found.message, f"run `consumer activate {stream.name}`")
    return Conclusion(None, SOUND)
