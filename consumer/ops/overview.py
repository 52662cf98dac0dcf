"""Works out all that an operator is told: the streams, the webhooks and sinks, the groups, and their problems.

`consumer status`, `doctor`, the page, `/status` and the metrics all render an `Overview`, and decide nothing more. Each
condition that an alert in deploy/prometheus/rules.yml waits for is a problem here as soon as it holds.
"""

from __future__ import annotations

import contextlib
import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from consumer import registry
from consumer.config import Config
from consumer.ops.status import Status, status_of, stored_statuses
from consumer.reasons import ACTIVATE, STATES, State, advice_for_all, commands_in, sentence
from consumer.store import database_of, members, schema
from consumer.store.database import ERASURE_OBSTACLES, Database, NoMirror, Sql, UnerasedText
from consumer.store.streams import Progress, Report
from consumer.text import listed, timestamp

if TYPE_CHECKING:
    from consumer.delivery.waiting import Queue

TROUBLED_STATES = (State.HALTED, State.BLOCKED, State.RETRYING, State.STOPPED, State.WAITING)
UNVERIFIED_SECONDS = 120
BACKLOG_POSITIONS = 1000
LAG_SECONDS = 10
UNDELIVERED_SECONDS = 60
DISCOVERY_SECONDS = 25 * 3600  # This is over a day, so that a daily `consumer discover` is enough.
UNITS = (("d", 86400), ("h", 3600), ("min", 60))

ERASURE_OVERDUE = "erasure-overdue"
UNVERIFIED, BEHIND, LOST_WRITES, KEPT = "not verified", "behind", "missing lost writes", "holding kept rows"
ADVICE = {
    State.WAITING: ACTIVATE,
    UNVERIFIED: "run `consumer diagnose {stream}`",
    BEHIND: "look for a slow handler, disk or server, and run `consumer diagnose {stream}`",
    LOST_WRITES: "run `consumer put-back {stream}` to plan writing them back. If the restore was meant to undo them, "
    "run `consumer history {stream} --export lost.jsonl --prune`",
    KEPT: "nothing can be written back to this source, so run `consumer history {stream} --export lost.jsonl --prune`",
}


BACKLOG_SECONDS = 5
BACKLOGS_KEPT = 60

Backlogs = tuple[int | None, ...]
"""A stream's recent backlog, oldest first. It is None where the backlog was unknown."""


class Problem(NamedTuple):
    """Describes something that needs a person."""

    kind: str  # What has the problem: a stream, webhook, sink, group, worker or mirror.
    condition: str  # With `streams` it completes "The stream is". Without them it is a whole title.
    seen: str  # This may quote a server, so nothing in it is ever offered as a command.
    advice: str | None  # our own words, with each command in backticks
    runbook: str  # The anchor of its section in the runbook.
    streams: Sequence[str] = ()
    reason: str | None = None
    since: str | None = None

    @property
    def message(self) -> str:
        return sentence(self.seen, self.advice)

    def as_json(self) -> dict[str, Any]:
        fields = {"next" if name == "advice" else name: value for name, value in self._asdict().items()}
        return fields | {"streams": list(self.streams), "commands": commands_in(self.advice)}


class GroupStatus(NamedTuple):
    name: str
    members: int
    discovered_at: str | None  # when a worker or `consumer discover` last looked for new members with success
    error: str | None  # why the latest look failed

    def discovery_stopped(self, now: float) -> bool:
        return bool(self.error or (self.discovered_at and age(self.discovered_at, now) > DISCOVERY_SECONDS))


class Facts(NamedTuple):
    """Holds the part of an overview that even a running worker must read from the destination."""

    kept: Mapping[str, dict[str, int]]  # by stream, and then by cause
    queues: Sequence[Queue]
    groups: Sequence[GroupStatus]
    problems: Sequence[Problem]  # those that belong to the mirror or the config as a whole


class Overview(NamedTuple):
    streams: Sequence[Status]  # Those in trouble come first.
    queues: Sequence[Queue]
    groups: Sequence[GroupStatus]
    problems: Sequence[Problem]  # The worst come first.
    now: float
    leftovers: Sequence[str] = ()  # streams that only the destination has, and that no worker runs

    def as_json(self) -> dict[str, Any]:
        keys = ("stream", "webhook", "kind", "state", "reason")
        return {
            "streams": msgspec.to_builtins(self.streams),
            "webhooks": [{key: getattr(it, key) for key in keys} for it in self.queues if it.failing],
            "skipped": [
                {"stream": it.stream, "webhook": it.webhook, "record_id": record_id}
                for it in self.queues
                for record_id in it.skipped
            ],
            "groups": [group._asdict() for group in self.groups],
            "problems": [problem.as_json() for problem in self.problems],
        }


def read_facts(database: Database, sql: Sql, config: Config) -> Facts:
    """Reads the facts from the destination. The code for kept rows and for queues is loaded only if there are any."""
    problems = [
        Problem("config", "A target selects no stream", seen, "correct it, and reload", "outbox-stuck")
        for seen in config.idle_patterns()
    ]
    problems += overdue_erasure(database.unerased_text(), config.destination.erase_hours, time.time())
    kept: Mapping[str, dict[str, int]] = {}
    queues: Sequence[Queue] = []
    if schema.has_rows(sql, "witness_displaced"):
        from consumer.store.kept import open_counts

        kept = open_counts(sql)
    if schema.has_rows(sql, "witness_cursors"):
        from consumer.delivery.waiting import queues_of

        queues = queues_of(sql, config)
    return Facts(kept, queues, groups_of(config, members.looks(sql)), problems)


def overdue_erasure(remains: UnerasedText | None, hours: float, now: float) -> Iterator[Problem]:
    if remains and now - remains.since_millis / 1000 > hours * 3600:
        since, cause = timestamp(remains.since_millis), remains.obstacle
        seen = f"Text that was deleted at {since} is still in the mirror's files. {ERASURE_OBSTACLES[cause]}"
        advice = "end that cause, then run `consumer erase`"
        yield Problem("mirror", "An erasure is overdue", seen, advice, ERASURE_OVERDUE, (), cause, since)


def groups_of(config: Config, looks: Mapping[str, tuple[int | None, str | None]]) -> list[GroupStatus]:
    sizes, found = Counter(member.group for member in config.members.values() if not member.dropped), []
    for name in config.groups:
        at_millis, error = looks.get(name, (None, None))
        found.append(GroupStatus(name, sizes[name], timestamp(at_millis) if at_millis else None, error))
    return found


def overview_of(statuses: Iterable[Status], facts: Facts, now: float, first: Sequence[Problem] = ()) -> Overview:
    """Works out the problems of these streams. `first` has those of the worker itself, which outrank the rest."""
    streams = sorted(statuses, key=lambda it: (STATES.index(it.state), -(it.pending_positions or 0), it.name))
    names = {stream.name for stream in streams}
    queues = [queue for queue in facts.queues if queue.stream in names]
    running = [stream for stream in streams if stream.state not in TROUBLED_STATES]
    problems = [
        *first,
        *(state_problem(stream) for stream in streams if stream.state in TROUBLED_STATES),
        *(problem for stream in running for problem in progress_problems(stream, now)),
        *target_problems(queues, {stream.name for stream in streams if stream.state == State.HALTED}, now),
        *(skipped_records(queue) for queue in queues if queue.skipped),
        *(problem for group in facts.groups for problem in group_problems(group, now)),
        *(lost_writes(stream, stream.kept) for stream in streams if stream.kept and stream.state != State.HALTED),
        *facts.problems,
    ]
    return Overview(streams, queues, facts.groups, problems, now)


def stored_overview(config: Config, names: Collection[str] | None = None) -> Overview:
    """Returns the overview of the named streams, or of all that the config has, from the destination alone."""
    now, found, facts = time.time(), {}, Facts({}, (), groups_of(config, {}), ())
    with contextlib.suppress(NoMirror), contextlib.closing(database_of(config, "read")) as db, db.read() as sql:
        schema.require_current(sql, writing=True)  # If the mirror has moved, that is why its streams have stopped.
        facts = read_facts(db, sql, config)
        found = stored_statuses(db, sql, int(now * 1000), facts.kept)
    unstarted = Report(seen="It has never run here.", advice="run `consumer run`")
    statuses = (
        found.get(name) or status_of(name, config.streams[name].source, unstarted, Progress(), {})
        for name in (config.streams if names is None else names)
    )
    idle = (State.STOPPED, State.HALTED, State.BLOCKED, State.WAITING)  # Otherwise another worker runs it.
    leftovers = sorted(name for name, it in found.items() if name not in config.streams and it.state in idle)
    return overview_of(statuses, facts, now)._replace(leftovers=leftovers)


def leftovers_note(names: Sequence[str]) -> str:
    return (
        f"The destination holds streams that this config does not have: {listed(names)}. Their rows stay in the views, "
        f"and go stale. If no other config follows them, drop each: `consumer drop {names[0]}`."
    )


def state_problem(stream: Status) -> Problem:
    """Describes a stream that is not working, by its state."""
    stopped = stream.state == State.STOPPED
    seen = stream.seen or "No worker is running it."
    advice = stream.next or ("run `consumer run`" if stopped else "run `consumer doctor`")
    section = stream.reason or ("worker-down" if stopped else "not-verified")
    return Problem("stream", stream.state, seen, advice, section, [stream.name], stream.reason, stream.halted_at)


def stream_problem(name: str, condition: str, seen: str, section: str) -> Problem:
    return Problem("stream", condition, seen, ADVICE[condition].format(stream=name), section, [name])


def progress_problems(stream: Status, now: float) -> Iterator[Problem]:
    """Finds what is wrong with a stream that is running. A first load has nothing to verify, and cannot fall behind."""
    unverified = age(stream.verified_at, now) if stream.verified_at else None
    if unverified is None and stream.state == State.FOLLOWING:
        yield stream_problem(stream.name, UNVERIFIED, "The mirror has never equalled its source yet.", "not-verified")
    elif unverified and unverified >= UNVERIFIED_SECONDS and stream.state != State.LOADING:
        seen = f"The mirror has not been known to equal its source for {duration(unverified)}."
        yield stream_problem(stream.name, UNVERIFIED, seen, "not-verified")
    # A busy stream always has some backlog, so the backlog must also be old. An unknown lag is at most `unverified`.
    pending, lag = stream.pending_positions or 0, stream.lag_seconds
    longest = unverified if lag is None else lag
    if stream.state == State.FOLLOWING and pending > BACKLOG_POSITIONS and (longest is None or longest > LAG_SECONDS):
        seen = f"The backlog is {pending:,}, and the lag is {'unknown' if lag is None else duration(lag)}."
        yield stream_problem(stream.name, BEHIND, seen, "backlog-growing")


def lost_writes(stream: Status, causes: Mapping[str, int]) -> Problem:
    """Describes a stream whose kept rows still wait for a decision."""
    counts = ", ".join(f"{count:,} {cause}" for cause, count in causes.items())
    seen = f"A reconcile kept rows that are neither put back nor pruned: {counts}."
    return stream_problem(
        stream.name, LOST_WRITES if registry.descriptor(stream.source).takes_put_back else KEPT, seen, "lost-writes"
    )


def target_problems(queues: Iterable[Queue], halted: Collection[str], now: float) -> Iterator[Problem]:
    """Yields one problem for each webhook or sink that fails or lags, however many streams it takes.

    A halt holds a stream's deliveries on purpose, so their wait is no problem.
    """
    stuck = defaultdict[str, list["Queue"]](list)
    for queue in queues:
        if queue.failing or (queue.waited(now) >= UNDELIVERED_SECONDS and queue.stream not in halted):
            stuck[queue.webhook].append(queue)
    for name, own in stuck.items():
        worst = max(own, key=lambda it: (it.failing, it.waited(now)))
        records, seconds = sum(it.records for it in own), max(it.waited(now) for it in own)
        oldest = f" The oldest message has waited {duration(seconds)}." if seconds else ""
        seen = f"{worst.reason} Records waiting: {records:,}.{oldest}"
        advice = worst.advice or f"bring it back, then run `consumer outbox retry {name}`"
        streams = [it.stream for it in own]
        yield Problem(worst.kind, f"not delivering to {name}", seen, advice, "outbox-stuck", streams)


def skipped_records(queue: Queue) -> Problem:
    seen = f"These records were skipped, so {queue.webhook} has had them as removals: {listed(queue.skipped)}."
    advice = "change or delete each at the source, and it is sent again"
    return Problem(queue.kind, f"incomplete in {queue.webhook}", seen, advice, "outbox-stuck", [queue.stream])


def group_problems(group: GroupStatus, now: float) -> Iterator[Problem]:
    discover = f"run `consumer discover --group {group.name} --key-file admin.key`"
    if group.error:
        title = f"Group {group.name} cannot look for new members"
        advice = f"put that right. If the group's own key names no scopes, then {discover}"
        yield Problem("group", title, group.error, advice, "group-not-growing")
    elif group.discovery_stopped(now):
        title = f"Group {group.name} no longer looks for new members"
        seen = f"The last look was at {group.discovered_at}, so any agent that is newer is not followed."
        yield Problem("group", title, seen, f"{discover}, and run it on a timer", "group-not-growing")
    elif not group.members:
        seen = "It has no member. A worker finds members only among the exact grants of the group's own key."
        advice = f"check groups.{group.name}.scopes, then {discover}"
        yield Problem("group", f"Group {group.name} follows nothing", seen, advice, "group-not-growing")


class SharedProblem(NamedTuple):
    """The problems that have one condition and one reason. They are shown together, so one restore is one entry."""

    problems: list[Problem]

    @property
    def first(self) -> Problem:
        return self.problems[0]

    @property
    def streams(self) -> list[str]:
        return [name for problem in self.problems for name in problem.streams]

    @property
    def title(self) -> str:
        if not (streams := self.streams):
            return self.first.condition
        others = f" and {len(streams) - 1:,} more are" if len(streams) > 1 else " is"
        return f"{streams[0]}{others} {self.first.condition}"

    def causes(self) -> dict[str, list[str]]:
        """Returns each distinct thing that was seen, with the streams that saw it."""
        found = defaultdict[str, list[str]](list)
        for problem in self.problems:
            found[problem.seen] += problem.streams
        return found

    def steps(self, pattern: str = "*") -> list[tuple[str, str]]:
        """Returns labelled advice: first the one command for all the streams, if there is one, and then the first's."""
        first = self.first
        if len({problem.advice for problem in self.problems}) == 1:
            return [("Next", first.advice)] if first.advice else []
        for_all = ADVICE.get(first.condition, "").format(stream=shlex.quote(pattern))
        if first.reason:
            for_all = advice_for_all(pattern, [first.reason] * len(self.problems)) or ""
        steps = [(f"Next, for all {len(self.problems):,}", for_all), (f"For {first.streams[0]} alone", first.advice)]
        return [(label, advice) for label, advice in steps if advice]


def shared(problems: Iterable[Problem]) -> list[SharedProblem]:
    alike = defaultdict[tuple[str, str | None], list[Problem]](list)
    for problem in problems:
        alike[problem.condition, problem.reason].append(problem)
    return [SharedProblem(each) for each in alike.values()]


def tally(states: Iterable[str]) -> dict[str, int]:
    """Counts the streams in each state, with trouble first."""
    counts = Counter(states)
    return {state: counts[state] for state in STATES if state in counts}


def age(moment: str, now: float) -> float:
    return max(0, now - datetime.fromisoformat(moment).timestamp())


def duration(seconds: float) -> str:
    """Formats a length of time in the largest unit of which it has at least two."""
    unit, size = next(((unit, size) for unit, size in UNITS if seconds >= 2 * size), ("s", 1))
    return f"{seconds / size:,.0f} {unit}"
