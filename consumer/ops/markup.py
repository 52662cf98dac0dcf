"""Builds HTML in which text stays text: every string is escaped unless `tag` made it."""

import base64
import hashlib
from html import escape
from importlib.resources import files

from consumer.base.text import printable


class Html(str):
    __slots__ = ()


def digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


STYLE, SCRIPT = (Html(files("consumer.ops").joinpath(name).read_text("utf-8")) for name in ("page.css", "page.js"))
POLICY = f"default-src 'none'; style-src {digest(STYLE)}; script-src {digest(SCRIPT)}; connect-src 'self'"
HEADERS = (("Content-Security-Policy", POLICY),)


def tag(name: str, /, *children: str, **attributes: object) -> Html:
    """`class_` and `aria_label` spell `class` and `aria-label`."""
    written = "".join(f' {key.rstrip("_").replace("_", "-")}="{escape(str(it))}"' for key, it in attributes.items())
    inner = "".join(child if isinstance(child, Html) else escape(printable(child, keep="\n")) for child in children)
    return Html(f"<{name}{written}>{inner}</{name}>")


def document(title: str, body: Html, *more_head: Html) -> str:
    head = tag(
        "head",
        Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'),
        *more_head,
        tag("title", f"{title} \N{MIDDLE DOT} witness-consumer"),
        tag("style", STYLE),
    )
    return "<!doctype html>" + tag("html", head, body, lang="en")
