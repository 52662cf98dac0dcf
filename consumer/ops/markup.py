"""Builds HTML in which text stays text: every string is escaped unless `tag` made it."""

from html import escape

from consumer.base.text import printable


class Html(str):
    __slots__ = ()


def tag(name: str, /, *children: str, **attributes: object) -> Html:
    """`class_` and `aria_label` spell `class` and `aria-label`."""
    written = "".join(f' {key.rstrip("_").replace("_", "-")}="{escape(str(it))}"' for key, it in attributes.items())
    inner = "".join(child if isinstance(child, Html) else escape(printable(child, keep="\n")) for child in children)
    return Html(f"<{name}{written}>{inner}</{name}>")
