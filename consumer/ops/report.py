"""Prepares an overview for a person: reads it from the destination alone, and groups the problems that are alike."""

import contextlib
import shlex
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from consumer.config import Config
from consumer.ops.overview import ADVICE, Facts, Overview, Problem, groups_of, overview_of, read_facts
from consumer.ops.status import status_of, stored_statuses
from consumer.reasons import State, advice_for_all
from consumer.store import database_of, schema
from consumer.store.database import NoMirror
from consumer.store.streams import Progress, Report
from consumer.text import listed


def stored_overview(config: Config, names: Collection[str] | None = None) -> Overview:
    """Returns the overview of the named streams, or of all that the config has, from the destination alone."""
    now, found, facts = time.time(), {}, Facts({}, (), groups_of(config, {}), ())
    with contextlib.suppress(NoMirror), contextlib.closing(database_of(config, "read")) as db, db.read() as sql:
        schema.require_current(sql, writing=True)  # if the mirror has moved, that is why its streams have stopped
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
