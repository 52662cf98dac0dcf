"""The differences that a plan or a verify has found: all are counted, and a few are kept to show."""

import sys
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from consumer.base.privacy import shows_text
from consumer.engine.scan import Part, scan
from consumer.engine.stream import Stream
from consumer.model import Gap, Record

KINDS = ("added", "changed", "removed")
SAMPLES = 5
SAMPLE_CHARACTERS = 80


@dataclass
class Findings:
    """Each kind says what the mirror needs: `removed` rows are held by the mirror alone."""

    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    samples: dict[str, list[dict[str, Any]]] = field(default_factory=lambda: {kind: [] for kind in KINDS})
    gaps: dict[Gap, None] = field(default_factory=dict)
    causes: Counter[str] = field(default_factory=Counter)  # of the rows that a reconcile would keep
    compared: int = 0
    left_out: int = 0  # they differ, but events not yet applied may explain it
    unchecked: int = 0  # no event announces their present state

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    def room(self, kind: str) -> int:
        return SAMPLES - len(self.samples[kind])

    def sample(self, kind: str, record_id: str, ours: Record | None, theirs: Record | None) -> None:
        if self.room(kind):
            self.samples[kind].append({"record_id": record_id, "mirror": brief(ours), "server": brief(theirs)})

    def absorb(self, more: "Findings") -> None:
        for kind in KINDS:
            self.counts[kind] += more.counts[kind]
            self.samples[kind] += more.samples[kind][: self.room(kind)]
        self.gaps |= more.gaps
        self.causes += more.causes
        self.compared += more.compared
        self.left_out += more.left_out
        self.unchecked += more.unchecked

    def as_json(self) -> dict[str, Any]:
        gaps = [gap.as_json() for gap in self.gaps]
        return {**self.counts, "compared": self.compared, "samples": self.samples, "coverage_gaps": gaps}


class ResumableFindings:
    """Findings that count only together with a scan position, so that a retry counts nothing twice."""

    def __init__(self, resume: str | None = None) -> None:
        self.resume, self.saved, self.pending = resume, Findings(), Findings()

    def save(self, resume: str | None) -> None:
        self.saved.absorb(self.pending)
        self.resume, self.pending = resume, Findings()

    async def scan(self, stream: Stream, take: Callable[[Part], Awaitable[None]]) -> None:
        """Goes on from the last save."""
        self.pending = Findings()
        await scan(stream, self.resume, take)


def brief(record: Record | None) -> dict[str, Any] | None:
    if record is None:
        return None
    return {"revision": record.revision, "text": record.text[:SAMPLE_CHARACTERS] if shows_text(sys.stdout) else None}
