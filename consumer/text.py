"""Prepares text for display. It makes values safe to show, and completes the commands that messages suggest.

A message writes a plain `consumer status` in backticks, and is stored so. When it is shown, the command is completed,
so that it works as pasted from any directory. Text in quotes is left alone, so a message must quote a server's words
with `!r`.
"""

import os
import re
import shlex
from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

# Controls, line separators, direction overrides and lone surrogates.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """Spells out every character that could drive a terminal or forge a log line."""
    return UNPRINTABLE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def timestamp(millis: int) -> str:
    """Formats a time as ISO 8601 in UTC, to the millisecond."""
    return datetime.fromtimestamp(millis / 1000, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def millis_of(moment: datetime) -> int:
    """Returns a time in milliseconds since 1970. A time with no zone is taken to be in UTC."""
    return round((moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp() * 1000)


def plural(count: int, noun: str) -> str:
    """Returns a count with its noun, such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Collection[str], most: int = 20) -> str:
    """Joins names with commas. Past `most` of them, it only counts the rest."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return (", ".join(list(names)[:most]) or "none") + more


ADMIN_VARIABLE = "CONSUMER_ADMIN"  # The systemd unit and consumer-admin set it.
# This matches text in quotes, also where it was cut short before its closing quote.
QUOTED = r"""(?<!\w)b?(?P<quote>['"])(?:(?:\\.|(?!(?P=quote))[^\\])*+(?P=quote)|.*(?= Next: ))"""
HINT_OR_QUOTED = re.compile(rf"`(?P<command>consumer [^`]+)`|{QUOTED}")
PLAIN_WORDS = re.compile(r"[\w .:=/,@+*?![\]'-]+")
NEEDS_NO_CONFIG = re.compile(r"^consumer (demo|runbook|sandbox)\b| --(help|config)\b")
MESSAGE_KEYS = ("error", "halt", "message", "next", "reason", "seen", "verdict")

_config: Path | None = None


def use_config(path: Path) -> None:
    """Sets the config that completed commands name.

    Links are not resolved, since Kubernetes swaps a mounted config's link.
    """
    global _config
    _config = path.absolute()


def completed_command(words: str) -> str:
    """Completes one command, which starts with "consumer"."""
    if not PLAIN_WORDS.fullmatch(words):
        return words
    admin = bool(os.environ.get(ADMIN_VARIABLE))
    implied = admin and str(_config) == os.environ.get("CONSUMER_CONFIG")
    if _config and not implied and not NEEDS_NO_CONFIG.search(words):
        # A backtick in the path would end the hint.
        words += " --config " + shlex.quote(str(_config)).replace("`", "'\"$(printf '\\140')\"'")
    return "sudo consumer-admin" + words.removeprefix("consumer") if admin else words


def completed(text: str) -> str:
    """Completes each command that a message has in backticks."""
    if "`consumer " not in text:
        return text
    return HINT_OR_QUOTED.sub(
        lambda found: f"`{completed_command(found['command'])}`" if found["command"] else found[0], text
    )


def completed_json(value: Any, key: str = "") -> Any:
    """Completes the commands in those fields of a JSON value that hold our messages.

    Others may hold a record's text.
    """
    if key == "commands" and isinstance(value, list):
        return [completed_command(words) for words in value]
    if isinstance(value, dict):
        return {name: completed_json(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [completed_json(inner) for inner in value]
    return completed(value) if isinstance(value, str) and key in MESSAGE_KEYS else value
