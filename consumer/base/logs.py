"""Writes the log, and keeps records' text out of it."""

import json
import logging
import os
import re
import sys
import time
import traceback
from pathlib import Path
from traceback import format_exception
from typing import IO, Any

from consumer.text import completed, printable, timestamp

OURS = f"{Path(__file__).parents[1]}/"
HIDDEN = "(its text may quote a record; to see it, run on a terminal or add --show-text)"
_asked = False


def ask_for_text(asked: bool) -> None:
    """Notes whether the user has passed `--show-text`."""
    global _asked
    _asked = asked


def shows_text(output: IO[str]) -> bool:
    """Returns whether records' text may be written to this output: on a terminal, or with `--show-text`."""
    return _asked or output.isatty()


def unquoted(error: Exception) -> str:
    """Returns a parser's or a database's error message, without the value that it quotes."""
    return re.sub(r"""['"].*['"]""", "'...'", str(error), flags=re.DOTALL)[:200]


def bare_traceback(error: BaseException) -> str:
    """Formats a traceback that cannot quote a record.

    It has every frame, class and database error code, but only the messages of errors that our own code raised.
    """
    parts: list[str] = []
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        frames = traceback.extract_tb(link.__traceback__)
        ours = frames and frames[-1].filename.startswith(OURS) and (frames[-1].line or "").startswith("raise ")
        code = getattr(link, "sqlite_errorname", None) or getattr(link, "sqlstate", None)
        said = str(link) if ours else f"{code} {HIDDEN}" if code else HIDDEN
        parts.append(f"Traceback (most recent call last):\n{''.join(frames.format())}{type(link).__name__}: {said}")
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return "\n\nThat led to:\n\n".join(reversed(parts))


logger = logging.getLogger("consumer")
chosen: list[int] = []
COLOURS = {logging.WARNING: "33", logging.ERROR: "31;1"}


def log(level: int, event: str, message: str, *, trace: bool = False, **fields: object) -> None:
    """Logs an event. With `trace`, it adds the traceback of the exception that is being handled.

    The record is complete and safe as it stands, since an application that embeds the worker formats it itself.
    """
    if logger.isEnabledFor(level):
        said, trail = completed(message), traceback_of(sys.exception()) if trace else None
        text = f"{fields['stream']}: {said}" if fields.get("stream") else said
        extra = {"fields": {"event": event, **fields, "message": said, "traceback": trail}}
        logger.log(level, "%s", printable(f"{text}\n{trail}" if trail else text, keep="\n"), extra=extra)


class LogOnce:
    """Logs each distinct message once, however often a retry or a poll meets it, until the trouble is over."""

    def __init__(self) -> None:
        self._logged: set[tuple[str, str]] = set()

    def __call__(self, level: int, event: str, message: str, **fields: Any) -> None:
        if (key := (message, repr(fields))) not in self._logged:
            self._logged.add(key)
            log(level, event, message, **fields)

    def reset(self) -> None:
        """Call this when the trouble is over, so that it is logged again if it comes back."""
        self._logged.clear()


def traceback_of(error: BaseException | None) -> str | None:
    """Formats an exception. Its own words may quote a record, so they are left out unless text may be shown."""
    if error is None:
        return None
    return "".join(format_exception(error)).rstrip() if shows_text(sys.stderr) else bare_traceback(error)


class JsonLines(logging.Formatter):
    """Formats each log record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {"time": timestamp(int(record.created * 1000)), "level": record.levelname.lower()}
        trail = traceback_of(record.exc_info[1]) if record.exc_info else None
        line |= getattr(record, "fields", {"event": record.name, "message": record.getMessage(), "traceback": trail})
        if record.name == "asyncio" and not shows_text(sys.stderr):  # Its later lines quote a task's result or error.
            line["message"] = record.getMessage().partition("\n")[0]
        return json.dumps({name: value for name, value in line.items() if value is not None})


class Readable(logging.Formatter):
    """Formats log records for a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        text = printable(super().format(record), keep="\n")
        if record.levelno in COLOURS and not os.environ.get("NO_COLOR"):
            text = f"\x1b[{COLOURS[record.levelno]}m{text}\x1b[0m"
        return f"{time.strftime('%H:%M:%S', time.localtime(record.created))} {text}"


def choose(level: int) -> None:
    """Sets the level that the user asked for, in place of each command's own."""
    chosen.append(level)
    configure(level)


def configure(level: int) -> None:
    """Takes over the logging of the whole process, so only a command may call it."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(Readable() if sys.stderr.isatty() else JsonLines())
    # Libraries stay at warnings: below that they log URLs, which can hold secrets.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logger.setLevel(chosen[-1] if chosen else level)
    if not shows_text(sys.stderr):
        sys.excepthook = lambda _, error, __: print(bare_traceback(error), file=sys.stderr)
