"""A record's text is shown only on a terminal, or when asked for: no delete follows it into a log."""

import re
import traceback
from pathlib import Path
from typing import IO

OURS = f"{Path(__file__).parents[1]}/"
HIDDEN = "(its text may quote a record; to see it, run on a terminal or add --show-text)"
_asked = False


def ask_for_text(asked: bool) -> None:
    global _asked
    _asked = asked


def shows_text(output: IO[str]) -> bool:
    return _asked or output.isatty()


def unquoted(error: Exception) -> str:
    """A parser's or a database's complaint, without the value that it quotes."""
    return re.sub(r"""['"].*['"]""", "'...'", str(error), flags=re.DOTALL)[:200]


def bare_traceback(error: BaseException) -> str:
    """Every frame, class and database error code, with the words of only those errors that we raise ourselves."""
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
