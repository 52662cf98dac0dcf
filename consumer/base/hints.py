"""Completes the commands that messages suggest, so that each works as pasted, from any directory.

A message writes a plain `consumer status` in backticks, and is stored so. It is completed only when it is shown.
Text in quotes is left alone, so a message must quote a server's words with `!r`.
"""

import os
import re
import shlex
from pathlib import Path
from typing import Any

ADMIN_VARIABLE = "CONSUMER_ADMIN"  # the systemd unit and consumer-admin set it
QUOTED = r"""(?<!\w)b?(?P<quote>['"])(?:(?:\\.|(?!(?P=quote))[^\\])*+(?P=quote)|.*(?= Next: ))"""  # whole, or cut short
HINT_OR_QUOTED = re.compile(rf"`(?P<command>consumer [^`]+)`|{QUOTED}")
PLAIN_WORDS = re.compile(r"[\w .:=/,@+*?![\]'-]+")
NEEDS_NO_CONFIG = re.compile(r"^consumer (demo|runbook|sandbox)\b| --(help|config)\b")
MESSAGE_KEYS = ("error", "halt", "message", "next", "reason", "verdict")

_config: Path | None = None


def use_config(path: Path) -> None:
    """Links are not resolved: Kubernetes swaps the one that a mounted config is behind."""
    global _config
    _config = path.absolute()


def command(words: str) -> str:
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
    if "`consumer " not in text:
        return text
    return HINT_OR_QUOTED.sub(lambda found: f"`{command(found['command'])}`" if found["command"] else found[0], text)


def completed_json(value: Any, key: str = "") -> Any:
    """Only the fields that hold our messages. Others may hold a record's text."""
    if isinstance(value, dict):
        return {name: completed_json(inner, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [completed_json(inner) for inner in value]
    return completed(value) if isinstance(value, str) and key in MESSAGE_KEYS else value
