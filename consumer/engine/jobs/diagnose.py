"""Checks a stream from outside, beside a daemon or not, and changes nothing."""

from typing import Any

from consumer.engine.stream import Stream
from consumer.errors import Blocked, Halt, Waiting
from consumer.reasons import LIMITS, next_step
from consumer.store import coverage, history

TRIES = 10


async def examine(stream: Stream) -> Halt | None:
    """What a diagnose finds now. Raises `Blocked` or `Waiting` if it cannot get that far."""
    await stream.stored()
    for _ in range(TRIES):
        stream.require_binding()
        point = stream.progress.point
        try:
            await stream.source.check(point)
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
    if row.state == "blocked":
        raise Blocked(row.report.reason or "", row.report.message or "")
    if found := await examine(stream):
        raise found


async def diagnosis(stream: Stream) -> dict[str, Any]:
    """Both sides' positions, the verdict in plain words, and the next command."""
    row, name = await stream.stored(), stream.name
    stored, found, blocked, waiting = stream.progress.halt, None, None, None
    try:
        found = await examine(stream)
    except Blocked as error:
        blocked = error
    except Waiting as error:
        waiting = error
    if blocked is None and row.state == "blocked" and row.report.reason == "outbox_full":
        blocked = Blocked("outbox_full", "The witness is sound, but a webhook's outbox is at its bound.")
    reason, verdict, step = None, "The server's history holds everything that the mirror has seen.", None
    if (scan := stream.progress.scan) and scan.purpose == "reconcile":
        reason, verdict = "reconciling", "A reconcile has begun and not finished."
    elif cause := blocked or found:
        reason, verdict = cause.reason, cause.message
    elif stored and stored.needs_reconcile:
        reason, verdict = (
            stored.reason,
            "A diagnose cannot see this halt's cause, so only `reconcile` clears it.",
        )
    elif stored:
        reason, verdict, step = (
            stored.reason,
            f"{verdict} The stream is still halted.",
            f"run `consumer resume {name}`",
        )
    elif waiting:
        verdict, step = waiting.message, f"run `consumer activate {name}`"
    trail, gaps = await stream.destination.read(lambda sql: (history.trail(sql, row.id), coverage.gaps(sql, row.id)))
    reachable = not blocked or blocked.reason == "outbox_full"
    return {
        "stream": name,
        "source": stream.source.kind,
        "state": "halted" if stored or found else "blocked" if blocked else row.state,
        "reason": reason,
        "verdict": verdict,
        "halt": stored and stored.message,
        "next": step or (reason and next_step(name, reason).removeprefix(f"run `consumer diagnose {name}`, then ")),
        **(await stream.source.describe(stream.progress.point, trail) if reachable else {}),
        "coverage_gaps": [gap.as_json() for gap in gaps],
        "limits": LIMITS.get(stream.source.kind, []),
    }
