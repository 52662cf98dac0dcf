"""Renders the status page and the runbook as HTML."""

import base64
import functools
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from importlib.resources import files
from itertools import groupby
from typing import Any
from urllib.parse import quote

from consumer.ops.overview import (
    BACKLOG_SECONDS,
    BACKLOGS_KEPT,
    TROUBLED_STATES,
    Backlogs,
    Overview,
    Problem,
    SharedProblem,
    age,
    duration,
    shared,
    tally,
)
from consumer.ops.status import Status
from consumer.reasons import STATES, State
from consumer.text import completed, completed_command, listed, printable, timestamp


class Html(str):
    """Marks text as safe HTML, which `tag` does not escape."""

    __slots__ = ()


def digest(source: str) -> str:
    """Returns the hash by which the content security policy allows an inline style or script."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


STYLE, SCRIPT = (Html(files("consumer.ops").joinpath(name).read_text("utf-8")) for name in ("page.css", "page.js"))
POLICY = f"default-src 'none'; style-src {digest(STYLE)}; script-src {digest(SCRIPT)}; connect-src 'self'"
HEADERS = (("Content-Security-Policy", POLICY),)


def tag(name: str, /, *children: str, **attributes: object) -> Html:
    """Returns an element. Write the attributes `class` and `aria-label` as `class_` and `aria_label`."""
    written = "".join(f' {key.rstrip("_").replace("_", "-")}="{escape(str(it))}"' for key, it in attributes.items())
    inner = "".join(child if isinstance(child, Html) else escape(printable(child, keep="\n")) for child in children)
    return Html(f"<{name}{written}>{inner}</{name}>")


def copyable(command: str) -> Html:
    """Shows a command, which a click or the Enter key copies. A line breaks between its words, not at their hyphens."""
    words = (tag("span", word) if word.strip() else word for word in re.split("( +)", command))
    return tag("code", *words, class_="command", role="button", tabindex=0, title="Copy")


def document(title: str, *body: str, head: str = "") -> str:
    """Returns a whole page, with our style and our script."""
    meta = Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">')
    whole_head = tag("head", meta, head, tag("title", f"{title} \N{MIDDLE DOT} witness-consumer"), tag("style", STYLE))
    return "<!doctype html>" + tag("html", whole_head, tag("body", *body, tag("script", SCRIPT)), lang="en")


OTHER_PAGE = re.compile(r"\[([^\]]+)\]\(([\w/-]+\.md)[^)]*\)")
COMMAND_LINE = re.compile(r"^consumer [^#\n]*[^#\s]", re.MULTILINE)
PLACEHOLDER = re.compile(r"(consumer[\w -]*)\bSTREAM\b")
HEADING = re.compile(r"^## (.*)", re.MULTILINE)
COMMAND_STARTS = ("consumer ", "sudo ", "kubectl ", "sqlite3 ")


def text(stream: str | None = None) -> str:
    """Returns the Markdown, with each command ready to paste. With no `stream`, the placeholder STREAM stays.

    The manual's other pages are not installed, so a link to one becomes its name.
    """
    markdown = files("consumer.ops").joinpath("runbook.md").read_text("utf-8")
    markdown = OTHER_PAGE.sub(r"\1 (docs/\2 in the repository)", markdown)
    markdown = PLACEHOLDER.sub(lambda found: found[1] + (stream or "STREAM"), markdown)
    return completed(COMMAND_LINE.sub(lambda found: completed_command(found[0]), markdown))


def anchor(heading: str) -> str:
    return re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-"))


def sections(markdown: str) -> dict[str, str]:
    """Returns each section's Markdown, by its anchor."""
    _, *parts = HEADING.split(markdown)
    return {anchor(name): f"## {name}{body}" for name, body in zip(parts[::2], parts[1::2], strict=True)}


@functools.lru_cache(32)
def render_runbook(stream: str | None = None) -> str:
    """Returns the runbook as a page, with a contents list and a way back to the status page."""
    from markdown_it import MarkdownIt

    parser, markdown = MarkdownIt("js-default"), text(stream)  # This preset has tables, and no raw HTML.
    parser.add_render_rule("fence", code_block)
    parser.add_render_rule("code_inline", inline_code)
    links = (tag("li", tag("a", name, href=f"#{anchor(name)}")) for name in HEADING.findall(markdown))
    parts = (tag("div", Html(parser.render(part)), id=name) for name, part in sections(markdown).items())
    about = f"for {stream}" if stream else ""
    way_back = tag(
        "nav", tag("a", "\N{LEFTWARDS ARROW} Status", href="./"), tag("a", "Contents", href="#contents"), about
    )
    opening = Html(parser.render(HEADING.split(markdown)[0]))
    return document("Runbook", way_back, tag("article", opening, tag("ul", *links, id="contents"), *parts))


def code_block(_: object, tokens: Sequence[Any], index: int, *__: object) -> str:
    """Shows each line by itself, so that its command can be copied without the comment that follows it."""
    lines = (re.split(r"(?:^|\s{2,})# ", line, maxsplit=1) for line in tokens[index].content.splitlines())
    shown = (tag("p", command and copyable(command), *(tag("small", it) for it in note)) for command, *note in lines)
    return tag("div", *shown, class_="script")


def inline_code(_: object, tokens: Sequence[Any], index: int, *__: object) -> str:
    code = tokens[index].content
    return copyable(code) if code.startswith(COMMAND_STARTS) else tag("code", code)


UNKNOWN = "\N{EN DASH}"
CAUSES_SHOWN = 3
NAMES_SHOWN = 5
FIGURES = ("Backlog", f"Last {BACKLOGS_KEPT * BACKLOG_SECONDS // 60} min", "Lag", "Records", "Verified")
RELOAD_WITHOUT_SCRIPT = Html('<noscript><meta http-equiv="refresh" content="10"></noscript>')
PLOT_STEP, PLOT_HEIGHT = 2, 18
PLOT_WIDTH = PLOT_STEP * BACKLOGS_KEPT
PLOT_SCALE_MIN = 10  # or a backlog of one would look like a peak


def render(overview: Overview, backlogs: Mapping[str, Backlogs]) -> str:
    """Returns the whole page. Its script keeps refreshing each element that is marked `data-live`."""
    counts, problems = tally(stream.state for stream in overview.streams), shared(overview.problems)
    tone, said = headline(problems, counts)
    clock = f"witness-consumer \N{MIDDLE DOT} {timestamp(int(overview.now * 1000))[:19].replace('T', ' ')} UTC"
    summary = tag(
        "header",
        tag("p", clock, class_="quiet"),
        tag("h1", said, class_=tone),
        tag("p", *(badge(state, f"{count:,} {state}") for state, count in counts.items()), class_="counts"),
        id="summary",
        data_live="",
    )
    no_match = tag("p", "No stream matches.", id="none", role="status", hidden="")
    return document(
        said,
        tag("p", "The worker is not answering. What follows is out of date.", id="silence", role="alert", hidden=""),
        summary,
        tag("div", *(card(problem, overview.now) for problem in problems), id="problems", data_live=""),
        Html('<input id="filter" type="search" placeholder="Filter by name or state" aria-label="Filter">'),
        tag("div", table(overview, backlogs), no_match, class_="sheet"),
        tag("footer", *(tag("a", path, href=path) for path in ("runbook", "status", "metrics", "livez", "readyz"))),
        head=RELOAD_WITHOUT_SCRIPT,
    )


def headline(problems: Sequence[SharedProblem], counts: Mapping[str, int]) -> tuple[str, str]:
    """Returns the state whose colour the headline takes, and its words."""
    total = sum(counts.values())
    if problems:
        worst, others = problems[0].first, len({problem.first.condition for problem in problems}) - 1
        count = sum(len(problem.streams) for problem in problems if problem.first.condition == worst.condition)
        more = f", with {others} more {'problem' if others == 1 else 'problems'}" if others else ""
        return tone_of(worst), (f"{subject(count, total)} " if count else "") + worst.condition + more
    if not counts:
        return State.STARTING, "The worker is starting"
    state, count = next(iter(counts.items()))
    return state, f"{subject(count, total)} {'on standby' if state == State.STANDBY else state}"


def subject(count: int, total: int) -> str:
    if count == total:
        return "The stream is" if total == 1 else f"All {total:,} streams are"
    return f"{count:,} of {total:,} streams {'is' if count == 1 else 'are'}"


def tone_of(problem: Problem) -> str:
    if problem.condition in TROUBLED_STATES:
        return problem.condition
    return State.HALTED if problem.kind == "worker" else State.RETRYING


def card(problem: SharedProblem, now: float) -> Html:
    """Shows one problem: its causes and what to do. If there is one command for many streams, that comes first."""
    first, causes = problem.first, problem.causes()
    title = tag(
        "h2",
        problem.title,
        tag("code", first.reason) if first.reason else "",
        tag("span", ago(first.since, now), class_="quiet") if first.since else "",
    )
    lines = [
        tag("p", tag("b", f"{listed(names, NAMES_SHOWN)}: ") if len(causes) > 1 else "", completed(seen))
        for seen, names in causes.items()
    ]
    if rest := lines[CAUSES_SHOWN:]:
        lines[CAUSES_SHOWN:] = [tag("details", tag("summary", f"Other causes: {len(rest):,}"), *rest)]
    steps = [tag("p", tag("b", f"{label}: "), *with_commands(advice)) for label, advice in problem.steps()]
    link = runbook_link(first, problem.streams[0] if len(problem.streams) == 1 else None)
    return tag(
        "section",
        title,
        *steps[:-1],
        tag("div", *lines, class_="cause"),
        *steps[-1:],
        tag("p", link),
        class_=tone_of(first),
    )


def runbook_link(problem: Problem, stream: str | None) -> Html:
    query = f"?stream={quote(stream)}" if stream else ""
    return tag("a", "Runbook", href=f"runbook{query}#{problem.runbook}")


def with_commands(advice: str) -> Iterator[str]:
    for number, part in enumerate(advice.split("`")):
        yield copyable(completed_command(part)) if number % 2 else part


def table(overview: Overview, backlogs: Mapping[str, Backlogs]) -> Html:
    """Lists every stream. The order ignores the figures, so that a stream keeps its place until its state changes."""
    problems = defaultdict[str, list[Problem]](list)
    for problem in overview.problems:
        for name in problem.streams:
            problems[name].append(problem)
    streams = sorted(overview.streams, key=lambda it: (not problems[it.name], STATES.index(it.state), it.name))
    head = tag("thead", tag("tr", *(tag("th", column, scope="col") for column in ("Stream", "State", *FIGURES))))
    bodies = (rows(it, problems[it.name], backlogs.get(it.name, ()), overview.now) for it in streams)
    return tag("table", head, *bodies, id="streams", data_live="")


def rows(stream: Status, problems: list[Problem], backlogs: Backlogs, now: float) -> Html:
    """Returns one row with a stream's figures, and a row of the full width for each of its details."""
    state, fraction, lag, pending = stream.state, stream.load_fraction, stream.lag_seconds, stream.pending_positions
    done = f" {fraction:.0%}" if state == State.LOADING and fraction is not None else ""
    labels = [it for it in (stream.reason, *(problem.condition for problem in problems)) if it and it != state]
    labels += [] if stream.readable else ["reads refused"]
    tone = State.RETRYING if problems and state not in TROUBLED_STATES else state
    figures = (
        UNKNOWN if pending is None else f"{pending:,}",
        plot(backlogs),
        UNKNOWN if lag is None else duration(lag),
        f"{stream.records:,}",
        tag("span", ago(stream.verified_at, now), title=stream.verified_at or ""),
    )
    first = tag(
        "tr",
        tag("th", stream.name, scope="row"),
        tag("td", badge(tone, state + done), *(tag("small", label) for label in labels)),
        *(tag("td", figure, data_label=label) for label, figure in zip(FIGURES, figures, strict=True)),
    )
    below = (
        tag("tr", tag("td", *said, colspan=len(FIGURES) + 2), class_=kind) for kind, said in notes(stream, problems)
    )
    return tag("tbody", first, *below, data_words=" ".join([stream.name, state, *labels]).lower())


def notes(stream: Status, problems: list[Problem]) -> Iterator[tuple[str, list[str]]]:
    """Yields the class and the content of each row below a stream's. A detail shows only under a filter."""
    for problem in problems:
        advice = [tag("b", " Next: "), *with_commands(problem.advice)] if problem.advice else []
        yield "note detail", [completed(problem.seen), *advice, " ", runbook_link(problem, stream.name)]
    if gaps := stream.coverage_gaps:
        count = tag("b", f"{gaps:,} coverage {'gap' if gaps == 1 else 'gaps'}", class_="waiting")
        yield "note", [count, *with_commands(f": see `consumer diagnose {stream.name}`")]
    for limit in stream.limits:
        yield "note", [limit]


def badge(state: str, text: str) -> Html:
    return tag("span", text, class_=f"badge {state}")


def ago(moment: str | None, now: float) -> str:
    return f"{duration(age(moment, now))} ago" if moment else "never"


def plot(backlogs: Backlogs) -> Html:
    """Draws a stream's recent backlog as a small line."""
    peak = max((backlog for backlog in backlogs if backlog is not None), default=None)
    if peak is None:
        return Html()
    line, box = tag("path", d=outline(backlogs, max(peak, PLOT_SCALE_MIN))), f"-1 -1 {PLOT_WIDTH + 2} {PLOT_HEIGHT + 2}"
    return tag("svg", tag("title", f"Peak: {peak:,}"), line, viewBox=box, role="img")


def outline(backlogs: Backlogs, scale: int) -> str:
    """Returns an SVG path that ends at the right edge, and is broken where the backlog was unknown."""
    heights = (None if it is None else PLOT_HEIGHT - round(PLOT_HEIGHT * it / scale) for it in backlogs)
    x, pen, strokes = PLOT_WIDTH - PLOT_STEP * (len(backlogs) - 1), "M", []
    for y, run in groupby(heights):
        length = PLOT_STEP * len(list(run))
        if y is not None:
            strokes.append(f"{pen}{x} {y}h{length - PLOT_STEP}")
        x, pen = x + length, "M" if y is None else "L"
    return "".join(strokes)
