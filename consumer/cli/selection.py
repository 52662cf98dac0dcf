"""Which streams a glob on the command line means, and how to name them in the next command."""

import shlex
from collections.abc import Collection, Sequence

from consumer.base.globs import matching
from consumer.base.text import listed
from consumer.errors import Misconfigured
from consumer.reasons import HALTS, PREVIEW, Reason, next_step


def selected(known: Collection[str], pattern: str) -> list[str]:
    if names := sorted(matching(known, pattern)):
        return names
    raise Misconfigured(f"No stream matches {pattern!r}, so nothing was done. There are: {listed(sorted(known))}.")


def command(verb: str, pattern: str, *options: str) -> str:
    return "`" + " ".join(["consumer", verb, shlex.quote(pattern), *options]) + "`"


def bulk_step(pattern: str, halts: Sequence[str]) -> str | None:
    """One step for streams that halted for these reasons, if there are several."""
    if len(halts) < 2 or Reason.DROPPING in halts:  # the glob may match streams that no one meant to drop
        return None
    if any(HALTS.get(reason, "").endswith(PREVIEW) for reason in halts):
        return f"run {command('reconcile', pattern, '--all-halted')} to preview the repair"
    return next_step(shlex.quote(pattern), halts[0]).replace(" --apply", " --all-halted --apply")
