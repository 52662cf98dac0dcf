"""The status page: what needs a person first, then every stream."""

import base64
import hashlib
from collections.abc import Iterator, Mapping
from datetime import datetime
from importlib.resources import files
from typing import Any, NamedTuple

from consumer.base.text import timestamp
from consumer.ops.markup import Html, tag
from consumer.ops.plot import plot
from consumer.ops.samples import BACKLOGS_KEPT, SAMPLE_SECONDS, Backlogs
from consumer.ops.worker import tally
from consumer.reasons import BLOCKS, HALTS, explain, next_step

Status = Mapping[str, Any]

STYLE, SCRIPT = (Html(files("consumer.ops").joinpath(name).read_text("utf-8")) for name in ("page.css", "page.js"))
TROUBLE = ("halted", "blocked", "retrying", "stopped", "waiting")
UNKNOWN = "\N{EN DASH}"
UNITS = (("d", 86400), ("h", 3600), ("min", 60))


def digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


POLICY = f"default-src 'none'; style-src {digest(STYLE)}; script-src {digest(SCRIPT)}; connect-src 'self'"
HEADERS = (("Content-Security-Policy", POLICY),)


class View(NamedTuple):
    streams: list[dict[str, Any]]  # trouble first
    backlogs: Mapping[str, Backlogs]
    now: float
    ready: bool
    responsive: bool


def render(view: View) -> str:
    """The script refreshes each element that is marked `data-live`."""
    counts = tally(stream["state"] for stream in view.streams)
    tone, said = headline(view, counts)
    groups = troubles(view.streams)
    explained = {group[0]["name"] for group in groups}
    clock = f"witness-consumer \N{MIDDLE DOT} {timestamp(int(view.now * 1000))[:19].replace('T', ' ')} UTC"
    summary = tag(
        "header",
        tag("p", clock, class_="quiet"),
        tag("h1", said, class_=tone),
        tag("p", *(badge(state, f"{count:,} {state}") for state, count in counts.items()), class_="counts"),
        id="summary",
        data_live="",
    )
    minutes = BACKLOGS_KEPT * SAMPLE_SECONDS // 60
    columns = ("Stream", "State", "Backlog", f"Last {minutes} min", "Lag", "Records", "Verified")
    rows = (row(stream, view, stream["name"] in explained) for stream in view.streams)
    table = tag(
        "table",
        tag("thead", tag("tr", *(tag("th", column, scope="col") for column in columns))),
        tag("tbody", *rows, id="streams", data_live=""),
    )
    body = tag(
        "body",
        tag("p", "The worker is not answering. What follows is out of date.", id="silence", role="alert", hidden=""),
        summary,
        tag("div", *(card(group, view.now) for group in groups), id="troubles", data_live=""),
        Html('<input id="filter" type="search" placeholder="Filter by name or state" aria-label="Filter">'),
        tag("div", table, class_="sheet"),
        tag("footer", *(tag("a", path, href=path) for path in ("status", "metrics", "livez", "readyz"))),
        tag("script", SCRIPT),
    )
    head = tag(
        "head",
        Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'),
        Html('<noscript><meta http-equiv="refresh" content="10"></noscript>'),
        tag("title", f"{said} \N{MIDDLE DOT} witness-consumer"),
        tag("style", STYLE),
    )
    return "<!doctype html>" + tag("html", head, body, lang="en")


def headline(view: View, counts: Mapping[str, int]) -> tuple[str, str]:
    """The state whose colour it takes, and its words."""
    if not view.responsive:
        return "halted", "A worker is stuck"
    if not view.ready or not counts:
        return "retrying", "Cannot reach the destination"
    (state, count), total = next(iter(counts.items())), len(view.streams)
    if total == 1:
        subject = "The stream is"
    else:
        subject = (
            f"All {total:,} streams are"
            if count == total
            else f"{count:,} of {total:,} streams {'is' if count == 1 else 'are'}"
        )
    return state, f"{subject} {'on standby' if state == 'standby' else state}"


def troubles(streams: list[dict[str, Any]]) -> list[list[Status]]:
    """Streams in the same trouble go together, so that one restore is one card."""
    groups: dict[tuple[str, str | None], list[Status]] = {}
    for stream in streams:
        if stream["state"] in TROUBLE:
            groups.setdefault((stream["state"], stream["reason"]), []).append(stream)
    return list(groups.values())


def card(group: list[Status], now: float) -> Html:
    first, others = group[0], len(group) - 1
    title = tag(
        "h2",
        first["name"] + (f" and {others:,} more are " if others else " is ") + first["state"],
        tag("code", first["reason"]) if first["reason"] else "",
        tag("span", ago(first["halted_at"], now), class_="quiet") if first["halted_at"] else "",
    )
    parts = [title, tag("p", f"{first['name']}: " if others else "", cause(first), class_="cause")]
    if step := advice(first):
        parts.append(tag("p", tag("b", "Next: "), *with_commands(step)))
    if others and first["state"] == "halted":
        parts.append(tag("p", *with_commands("To preview every repair at once: `consumer reconcile --all-halted`")))
    return tag("section", *parts, class_=first["state"])


def advice(stream: Status) -> str:
    """In our own words only. A message can quote the server, so nothing in one is offered as a command."""
    return next_step(stream["name"], stream["reason"]) if stream["reason"] in HALTS | BLOCKS else ""


def cause(stream: Status) -> str:
    message: str = stream["message"] or ""
    return message.removesuffix(explain(stream["name"], stream["reason"], "")) if advice(stream) else message


def with_commands(text: str) -> Iterator[str]:
    for number, part in enumerate(text.split("`")):
        yield tag("code", part, class_="command", title="Click to copy") if number % 2 else part


def row(stream: Status, view: View, explained: bool) -> Html:
    state, fraction, lag = stream["state"], stream["load_fraction"], stream["lag_seconds"]
    done = f" {fraction:.0%}" if state == "loading" and fraction is not None else ""
    return tag(
        "tr",
        tag("th", stream["name"], *(tag("small", *note) for note in notes(stream, explained)), scope="row"),
        tag("td", badge(state, state + done), tag("small", stream["reason"]) if stream["reason"] else ""),
        tag("td", UNKNOWN if stream["pending_positions"] is None else f"{stream['pending_positions']:,}"),
        tag("td", plot(view.backlogs.get(stream["name"], ()))),
        tag("td", UNKNOWN if lag is None else duration(lag)),
        tag("td", f"{stream['records']:,}"),
        tag("td", ago(stream["verified_at"], view.now), title=stream["verified_at"] or ""),
        data_words=f"{stream['name']} {state} {stream['reason'] or ''}".lower(),
    )


def notes(stream: Status, explained: bool) -> Iterator[list[str]]:
    if stream["message"] and not explained:
        step = advice(stream)
        yield [tag("span", cause(stream), *([" Next: ", *with_commands(step)] if step else []), class_="detail")]
    if gaps := stream["coverage_gaps"]:
        count = tag("b", f"{gaps:,} coverage {'gap' if gaps == 1 else 'gaps'}", class_="waiting")
        yield [count, *with_commands(f": see `consumer diagnose {stream['name']}`")]
    for limit in stream["limits"]:
        yield [limit]


def badge(state: str, text: str) -> Html:
    return tag("span", text, class_=f"badge {state}")


def ago(moment: str | None, now: float) -> str:
    return f"{duration(max(0, now - datetime.fromisoformat(moment).timestamp()))} ago" if moment else "never"


def duration(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in UNITS if seconds >= 2 * size), ("s", 1))
    return f"{seconds / size:,.0f} {unit}"
