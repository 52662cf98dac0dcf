"""A record's note and its latest provenance, wherever they are stored, against a plain dict of each."""

import contextlib
import random

import pytest

from consumer.model import Note, Record, Removal, Step
from consumer.store import open_database, records
from consumer.store.streams import Progress, Scanning
from consumer.store.transaction import Transaction

IDS = [f"r{number}" for number in range(6)]


def random_step(rng, number, *, scanning):
    """A write always has provenance here. Only a feed keeps notes."""
    put, removed, unmoved = ({key for key in IDS if rng.random() < 0.2} for _ in range(3))
    noted = [] if scanning else rng.sample(IDS, 2)
    return Step(
        puts=[Record(key, number, "{}") for key in sorted(put)],
        removals=[Removal(key, "hidden") for key in sorted(removed - put)],
        provenance=dict.fromkeys(put | removed | unmoved, f"provenance {number}"),
        notes={key: rng.choice([None, Note(number, f"note {number}")]) for key in noted},
    )


@pytest.mark.both
def test_the_latest_note_and_provenance_are_found_after_any_steps(destination):
    rng, provenance, noted, position = random.Random(1), {}, {}, 0
    database = open_database(destination.url, "create", destination.settings.get("schema"))
    with contextlib.closing(database), database.write() as sql:
        for number in range(2, 150):
            scan = Scanning("reconcile", 1) if rng.random() < 0.3 else None
            transaction = Transaction(sql, 1, "cache", Progress(position=position, scan=scan), None, 0)
            step, mirror = random_step(rng, number, scanning=scan), transaction.records
            if not scan:
                mirror.notes(IDS)
            transaction.apply(step)
            position, provenance, noted = (
                transaction.progress.position,
                provenance | step.provenance,
                noted | step.notes,
            )
            if number % 20 == 0:
                records.forget_reminders(sql, 1)
                noted = {}
            traces = mirror.marks(IDS) | mirror.held(IDS)
            assert {key: it.provenance for key, it in traces.items()} == {key: provenance[key] for key in traces}
            due = mirror.due(number - 2, 0, 100)
            assert due.notes == {key: note.text for key, note in noted.items() if note and note.due <= number - 2}
            assert due.any_notes == any(noted.values())
        assert len(traces) == len(IDS)
