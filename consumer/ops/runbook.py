"""The runbook, as text and as a page. In the repository, runbook.md is a link to the one in docs/."""

import re
from importlib.resources import files

from consumer.base import hints
from consumer.ops.markup import Html, document, tag

OTHER_PAGE = re.compile(r"\[([^\]]+)\]\(([\w/-]+\.md)[^)]*\)")
EXAMPLE = re.compile(r"^consumer [^#\n]*[^#\s]", re.MULTILINE)
HEADING = re.compile(r"^## (.*)", re.MULTILINE)


def text() -> str:
    """The other pages are not installed, so a link to one becomes its name."""
    markdown = files("consumer.ops").joinpath("runbook.md").read_text("utf-8")
    markdown = OTHER_PAGE.sub(r"\1 (docs/\2 in the repository)", markdown)
    return hints.completed(EXAMPLE.sub(lambda found: hints.command(found[0]), markdown))


def anchor(heading: str) -> str:
    return re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-"))


def sections() -> dict[str, str]:
    """Each section's Markdown, by its anchor."""
    _, *parts = HEADING.split(text())
    return {anchor(name): f"## {name}{body}" for name, body in zip(parts[::2], parts[1::2], strict=True)}


def render() -> str:
    from markdown_it import MarkdownIt

    to_html = MarkdownIt("js-default").render  # with tables, and no raw HTML
    opening = Html(to_html(HEADING.split(text())[0]))
    parts = (tag("div", Html(to_html(markdown)), id=name) for name, markdown in sections().items())
    return document("Runbook", tag("body", tag("article", opening, *parts)))
