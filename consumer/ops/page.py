"""The status page: what needs a person first, then every stream."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from consumer.base import hints
from consumer.base.text import listed, timestamp
from consumer.ops.markup import SCRIPT, Html, document, tag
from consumer.ops.plot import plot
from consumer.ops.problems import BULK_REPAIR, TROUBLED_STATES, Problem, Status, age, duration
from consumer.ops.samples import BACKLOGS_KEPT, SAMPLE_SECONDS, Backlogs
from consumer.ops.worker import tally
from consumer.reasons import STATES, State

UNKNOWN = "\N{EN DASH}"
CAUSES_SHOWN = 3
NAMES_SHOWN = 5
RELOAD_WITHOUT_SCRIPT = Html('<noscript><meta http-equiv="refresh" content="10"></noscript>')


class View(NamedTuple):
    streams: Sequence[Status]
    problems: Sequence[Problem]  # the worst first
    backlogs: Mapping[str, Backlogs]
    now: float
    responsive: bool = True
    destination_error: str | None = None


def render(view: View) -> str:
    """The script refreshes each element that is marked `data-live`."""
    counts = tally(stream["state"] for stream in view.streams)
    tone, said = headline(view, counts)
    clock = f"witness-consumer \N{MIDDLE DOT} {timestamp(int(view.now * 1000))[:19].replace('T', ' ')} UTC"
    summary = tag(
        "header",
        tag("p", clock, class_="quiet"),
        tag("h1", said, class_=tone),
        tag("p", *(badge(state, f"{count:,} {state}") for state, count in counts.items()), class_="counts"),
        id="summary",
        data_live="",
    )
    body = tag(
        "body",
        tag("p", "The worker is not answering. What follows is out of date.", id="silence", role="alert", hidden=""),
        summary,
        tag("div", *cards(view, counts), id="problems", data_live=""),
        Html('<input id="filter" type="search" placeholder="Filter by name or state" aria-label="Filter">'),
        tag("div", table(view), tag("p", "No stream matches.", id="none", role="status", hidden=""), class_="sheet"),
        tag("footer", *(tag("a", path, href=path) for path in ("runbook", "status", "metrics", "livez", "readyz"))),
        tag("script", SCRIPT),
    )
    return document(said, body, RELOAD_WITHOUT_SCRIPT)


def headline(view: View, counts: Mapping[str, int]) -> tuple[str, str]:
    """Returns the state whose colour it takes, and its words."""
    if not view.responsive:
        return State.HALTED, "A worker is stuck"
    if view.destination_error:
        return State.RETRYING, "Cannot reach the destination"
    if not counts:
        return State.STARTING, "The worker is starting"
    if not view.problems:
        state, count = next(iter(counts.items()))
        return state, f"{subject(count, len(view.streams))} {'on standby' if state == 'standby' else state}"
    worst = view.problems[0].condition
    count = sum(problem.condition == worst for problem in view.problems)
    others = len({problem.condition for problem in view.problems}) - 1
    more = f", with {others} more {'problem' if others == 1 else 'problems'}" if others else ""
    return tone_of(worst), f"{subject(count, len(view.streams))} {worst}{more}"


def subject(count: int, total: int) -> str:
    if count == total:
        return "The stream is" if total == 1 else f"All {total:,} streams are"
    return f"{count:,} of {total:,} streams {'is' if count == 1 else 'are'}"


def tone_of(condition: str) -> str:
    return condition if condition in TROUBLED_STATES else State.RETRYING


def cards(view: View, counts: Mapping[str, int]) -> Iterator[Html]:
    """Streams with the same problem share a card, so that one restore is one card."""
    if not view.responsive:
        cause = "A handler, a write or the event loop has not returned for ops.stuck_seconds."
        yield worker_card(State.HALTED, "A worker is stuck", cause, "look at the handler and the disk, then restart it")
    if view.destination_error:
        step = "the worker keeps trying. To check the set-up, run `consumer doctor`"
        yield worker_card(State.RETRYING, "Cannot reach the destination", view.destination_error, step)
    groups: dict[tuple[str, str | None], list[Problem]] = {}
    for problem in view.problems:
        groups.setdefault((problem.condition, problem.reason), []).append(problem)
    for (condition, _), group in groups.items():
        yield card(group, view.now, bulk=condition == State.HALTED and counts[State.HALTED] > 1)


def worker_card(tone: str, title: str, cause: str, step: str) -> Html:
    said = tag("p", hints.completed(cause), class_="cause")
    return tag("section", tag("h2", title), said, advice("Next: ", step, "worker-down"), class_=tone)


def card(group: list[Problem], now: float, *, bulk: bool) -> Html:
    first, others = group[0], len(group) - 1
    title = tag(
        "h2",
        first.stream + (f" and {others:,} more are " if others else " is ") + first.condition,
        tag("code", first.reason) if first.reason else "",
        tag("span", ago(first.since, now), class_="quiet") if first.since else "",
    )
    label = f"Next, for {first.stream}: " if others and first.step != group[1].step else "Next: "
    parts = [title, *causes(group), advice(label, first.step, first.section)]
    if bulk:
        parts.append(tag("p", *with_commands(BULK_REPAIR)))
    return tag("section", *parts, class_=tone_of(first.condition))


def causes(group: list[Problem]) -> list[Html]:
    """Each distinct cause, with the streams that have it."""
    streams: dict[str, list[str]] = {}
    for problem in group:
        streams.setdefault(hints.completed(problem.cause), []).append(problem.stream)
    lines = [
        tag("p", tag("b", f"{listed(names, NAMES_SHOWN)}: ") if len(group) > 1 else "", cause, class_="cause")
        for cause, names in streams.items()
    ]
    if rest := lines[CAUSES_SHOWN:]:
        return [*lines[:CAUSES_SHOWN], tag("details", tag("summary", f"Other causes: {len(rest):,}"), *rest)]
    return lines


def advice(label: str, step: str, section: str) -> Html:
    words = [tag("b", label), *with_commands(step), ". "] if step else []
    return tag("p", *words, tag("a", "Runbook", href=f"runbook#{section}"))


def with_commands(text: str) -> Iterator[str]:
    for number, part in enumerate(text.split("`")):
        if number % 2:
            yield tag("code", hints.command(part), class_="command", role="button", tabindex=0, title="Copy")
        else:
            yield part


def table(view: View) -> Html:
    """The order ignores the figures, so that a row keeps its place until its state changes."""
    problems: dict[str, list[Problem]] = {}
    for problem in view.problems:
        problems.setdefault(problem.stream, []).append(problem)
    streams = sorted(view.streams, key=lambda it: (it["name"] not in problems, STATES.index(it["state"]), it["name"]))
    minutes = BACKLOGS_KEPT * SAMPLE_SECONDS // 60
    columns = ("Stream", "State", "Backlog", f"Last {minutes} min", "Lag", "Records", "Verified")
    rows = (row(stream, problems.get(stream["name"], []), view) for stream in streams)
    return tag(
        "table",
        tag("thead", tag("tr", *(tag("th", column, scope="col") for column in columns))),
        tag("tbody", *rows, id="streams", data_live=""),
    )


def row(stream: Status, problems: list[Problem], view: View) -> Html:
    state, fraction, lag = stream["state"], stream["load_fraction"], stream["lag_seconds"]
    done = f" {fraction:.0%}" if state == State.LOADING and fraction is not None else ""
    labels = [it for it in (stream["reason"], *(problem.condition for problem in problems)) if it and it != state]
    tone = State.RETRYING if problems and state not in TROUBLED_STATES else state
    return tag(
        "tr",
        tag("th", stream["name"], *notes(stream, problems), scope="row"),
        tag("td", badge(tone, state + done), *(tag("small", label) for label in labels)),
        tag("td", UNKNOWN if stream["pending_positions"] is None else f"{stream['pending_positions']:,}"),
        tag("td", plot(view.backlogs.get(stream["name"], ()))),
        tag("td", UNKNOWN if lag is None else duration(lag)),
        tag("td", f"{stream['records']:,}"),
        tag("td", ago(stream["verified_at"], view.now), title=stream["verified_at"] or ""),
        data_words=" ".join([stream["name"], state, *labels]).lower(),
    )


def notes(stream: Status, problems: list[Problem]) -> Iterator[Html]:
    """A detail shows only while the table is filtered."""
    for problem in problems:
        step = [" Next: ", *with_commands(problem.step)] if problem.step else []
        yield tag("small", hints.completed(problem.cause), *step, class_="detail")
    if stream["message"] and stream["state"] not in TROUBLED_STATES:
        yield tag("small", hints.completed(stream["message"]), class_="detail")
    if gaps := stream["coverage_gaps"]:
        count = tag("b", f"{gaps:,} coverage {'gap' if gaps == 1 else 'gaps'}", class_="waiting")
        yield tag("small", count, *with_commands(f": see `consumer diagnose {stream['name']}`"))
    for limit in stream["limits"]:
        yield tag("small", limit)


def badge(state: str, text: str) -> Html:
    return tag("span", text, class_=f"badge {state}")


def ago(moment: str | None, now: float) -> str:
    return f"{duration(age(moment, now))} ago" if moment else "never"
