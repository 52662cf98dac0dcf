"""Logs: readable on a terminal, JSON lines anywhere else."""

import json
import logging
import os
import sys
import time

from consumer.base.hints import completed
from consumer.base.privacy import bare_traceback, shows_text
from consumer.base.text import printable, timestamp

logger = logging.getLogger("consumer")
chosen: list[int] = []
COLOURS = {logging.WARNING: "33", logging.ERROR: "31;1"}


def log(level: int, event: str, message: str, *, trace: bool = False, **fields: object) -> None:
    if logger.isEnabledFor(level):
        logger.log(level, "%s", completed(message), exc_info=trace, extra={"fields": {"event": event, **fields}})


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": timestamp(int(record.created * 1000)), "level": record.levelname.lower()}
        line |= getattr(record, "fields", {"event": record.name}) | {"message": record.getMessage()}
        if record.name == "asyncio" and not shows_text(sys.stderr):  # its later lines quote a task's result or error
            line["message"] = record.getMessage().partition("\n")[0]
        if record.exc_info and (error := record.exc_info[1]):
            whole = shows_text(sys.stderr)
            line["traceback"] = self.formatException(record.exc_info) if whole else bare_traceback(error)
        return json.dumps({name: value for name, value in line.items() if value is not None})


class Readable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        stream = getattr(record, "fields", {}).get("stream")
        text = printable(f"{f'{stream}: ' if stream else ''}{record.getMessage()}", keep="\n")
        if record.levelno in COLOURS and not os.environ.get("NO_COLOR"):
            text = f"\x1b[{COLOURS[record.levelno]}m{text}\x1b[0m"
        if record.exc_info:
            text += "\n" + printable(self.formatException(record.exc_info), keep="\n")
        return f"{time.strftime('%H:%M:%S', time.localtime(record.created))} {text}"


def choose(level: int) -> None:
    """The user's level, in place of each command's own."""
    chosen.append(level)
    configure(level)


def configure(level: int) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(Readable() if sys.stderr.isatty() else JsonLines())
    # Libraries stay at warnings: below that they log URLs, which can hold secrets.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logger.setLevel(chosen[-1] if chosen else level)
    if not shows_text(sys.stderr):
        sys.excepthook = lambda _, error, __: print(bare_traceback(error), file=sys.stderr)
