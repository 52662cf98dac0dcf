"""What needs a person: each condition that an alert in deploy/prometheus/rules.yml waits on, as soon as it holds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from consumer.reasons import BLOCKS, HALTS, State, explain, next_step

if TYPE_CHECKING:  # `consumer status` starts faster without them
    from consumer.delivery.waiting import Queue
    from consumer.ops.samples import Backlogs

Status = Mapping[str, Any]

TROUBLED_STATES = (State.HALTED, State.BLOCKED, State.RETRYING, State.STOPPED, State.WAITING)
UNVERIFIED_SECONDS = 120
BACKLOG_POSITIONS = 1000
LAG_SECONDS = 10
UNDELIVERED_SECONDS = 60
BULK_REPAIR = "To preview the repair of every halted stream at once, run `consumer reconcile --all-halted`."
UNITS = (("d", 86400), ("h", 3600), ("min", 60))


class Problem(NamedTuple):
    stream: str
    condition: str  # completes "The stream is"
    cause: str  # it may quote a server, so nothing in it is offered as a command
    step: str  # only our own words
    section: str  # of the runbook
    reason: str | None = None
    since: str | None = None


def problems_of(
    streams: Sequence[Status], queues: Iterable["Queue"], backlogs: Mapping[str, "Backlogs"], now: float, started: float
) -> list[Problem]:
    """The worst first, if the streams are. A stream that was never verified counts from `started`."""
    found = [state_problem(stream) for stream in streams if stream["state"] in TROUBLED_STATES]
    running = [stream for stream in streams if stream["state"] not in TROUBLED_STATES]
    halted = {stream["name"] for stream in streams if stream["state"] == State.HALTED}  # it holds deliveries on purpose
    return [
        *found,
        *unverified(running, now, started),
        *undelivered((queue for queue in queues if queue.stream not in halted), now),
        *behind(running, backlogs),
    ]


def state_problem(stream: Status) -> Problem:
    name, state, reason, message = stream["name"], stream["state"], stream["reason"], stream["message"] or ""
    if reason in HALTS | BLOCKS:
        cause = message.removesuffix(explain(name, reason, ""))
        return Problem(name, state, cause, next_step(name, reason), reason, reason, stream["halted_at"])
    step = "" if "`consumer " in message or " Next: " in message else "run `consumer doctor`"
    return Problem(name, state, message, step, "worker-down" if state == State.STOPPED else "not-verified", reason)


def unverified(streams: Iterable[Status], now: float, started: float) -> Iterator[Problem]:
    for stream in streams:
        name, seconds = stream["name"], age(stream["verified_at"], now) if stream["verified_at"] else now - started
        if seconds >= UNVERIFIED_SECONDS and stream["state"] != State.LOADING:  # a load has no witness yet
            cause = f"The mirror has not been known to equal its source for {duration(seconds)}."
            yield Problem(name, "not verified", cause, f"run `consumer diagnose {name}`", "not-verified")


def undelivered(queues: Iterable["Queue"], now: float) -> Iterator[Problem]:
    for queue in queues:
        seconds = max(0, now - queue.oldest_millis / 1000) if queue.oldest_millis else 0
        if (queue.error and queue.messages) or seconds >= UNDELIVERED_SECONDS:
            waiting = f"Records waiting: {queue.records:,}. The oldest message has waited {duration(seconds)}."
            cause = f"{queue.error} {waiting}" if queue.error else waiting
            step = "run `consumer outbox` to see what waits, and bring the receiver back"
            yield Problem(queue.stream, f"not delivering to {queue.webhook}", cause, step, "outbox-stuck")


def behind(streams: Iterable[Status], backlogs: Mapping[str, "Backlogs"]) -> Iterator[Problem]:
    """A busy stream always has some backlog, so it must also be old, or have risen over the last two samples."""
    for stream in streams:
        name, pending, lag = stream["name"], stream["pending_positions"] or 0, stream["lag_seconds"] or 0
        earlier, later = (it or 0 for it in (None, None, *backlogs.get(name, ()))[-2:])
        rising = BACKLOG_POSITIONS < earlier < later <= pending
        if stream["state"] == State.FOLLOWING and pending > BACKLOG_POSITIONS and (rising or lag > LAG_SECONDS):
            cause = f"The backlog is {pending:,}{' and rising' if rising else ''}, and the lag is {duration(lag)}."
            step = f"look for a slow handler, disk or server, and run `consumer diagnose {name}`"
            yield Problem(name, "behind", cause, step, "backlog-growing")


def age(moment: str, now: float) -> float:
    return max(0, now - datetime.fromisoformat(moment).timestamp())


def duration(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in UNITS if seconds >= 2 * size), ("s", 1))
    return f"{seconds / size:,.0f} {unit}"
