"""Properties of the pure decisions: the page check, the merge and the verdict."""

import contextlib
import hashlib
import json
import uuid

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from consumer.engine.scan import DISPLACED_CHARACTERS_MAX, merge, portions
from consumer.errors import Halt
from consumer.model import Record
from consumer.sources.qilbeedb.positions import halt_for
from consumer.sources.qilbeedb.wire import (
    ChangesPage,
    Checkpoint,
    Cursor,
    Diagnostics,
    FeedEntry,
    JournalChange,
    Position,
    check_diagnostics,
    check_listing,
    check_page,
)

JOURNAL, GENERATION = str(uuid.UUID(int=1)), str(uuid.UUID(int=2))


def cursor(sequence, history="ours"):
    return Cursor(2, JOURNAL, GENERATION, sequence, hashlib.sha256(f"{history} {sequence}".encode()).hexdigest())


def entry(sequence):
    return FeedEntry(cursor(sequence), JournalChange("created", str(uuid.UUID(int=sequence)), 1, 0))


@st.composite
def pages(draw):
    """The arguments of `check_page`, for a sound page."""
    start = draw(st.integers(0, 9) | st.integers(2**63 - 5, 2**64 - 20))
    fence, limit = start + draw(st.integers(1, 12)), draw(st.integers(1, 8))
    last = min(start + limit, fence)
    entries = [entry(sequence) for sequence in range(start + 1, last + 1)]
    return ChangesPage(True, last == fence, entries, cursor(last), cursor(fence)), cursor(start), cursor(fence), limit


def with_entry(page, index, *entries):
    return replace(page, changes=[*page.changes[:index], *entries, *page.changes[index + 1 :]])


def with_cursor(page, index, **fields):
    old = page.changes[index]
    return with_entry(page, index, replace(old, cursor=replace(old.cursor, **fields)))


FLAWS = {
    "an event dropped": lambda page, i: with_entry(page, i),
    "an event repeated": lambda page, i: with_entry(page, i, page.changes[i], page.changes[i]),
    "one event too many": lambda page, i: with_entry(page, len(page.changes), entry(page.next_cursor.sequence + 1)),
    "a position changed": lambda page, i: with_cursor(page, i, sequence=page.changes[i].cursor.sequence + 1),
    "another journal": lambda page, i: with_cursor(page, i, journal_id=GENERATION),
    "another generation": lambda page, i: with_cursor(page, i, generation=JOURNAL),
    "a malformed digest": lambda page, i: with_cursor(page, i, prefix_digest="a\0"),
    "a malformed id": lambda page, i: with_entry(
        page, i, replace(page.changes[i], change=JournalChange("created", "", 1, 0))
    ),
    "another next_cursor": lambda page, i: replace(page, next_cursor=cursor(page.next_cursor.sequence, "theirs")),
    "no next_cursor": lambda page, i: replace(page, next_cursor=None),
    "another fence": lambda page, i: replace(page, high_watermark=cursor(page.high_watermark.sequence, "theirs")),
    "its end misstated": lambda page, i: replace(page, complete=not page.complete),
    "inactive": lambda page, i: replace(page, active=False),
}


@given(pages(), st.integers(0, 7))
def test_a_sound_page_passes_and_any_one_flaw_refuses_it(sound, index):
    page, *asked = sound
    check_page(page, *asked)
    for flaw, spoil in FLAWS.items():
        with contextlib.suppress(Halt):
            check_page(spoil(page, index % len(page.changes)), *asked)
            pytest.fail(f"a page passed with {flaw}")


ids = st.integers(1, 12).map(lambda number: str(uuid.UUID(int=number)))


@given(st.lists(ids, max_size=4), st.none() | ids, st.none() | ids)
def test_a_listing_passes_exactly_when_it_ascends_within_its_range(listed, after, next_after):
    low, high = after or "", next_after or "z"
    sound = listed == sorted(set(listed)) and low < high and all(low < key <= high for key in listed)
    with contextlib.nullcontext() if sound else pytest.raises(Halt):
        check_listing([Record(key, 1, "{}") for key in listed], after, next_after)


bodies = st.dictionaries(ids, st.fixed_dictionaries({"revision": st.integers(1, 2), "text": st.sampled_from("aé")}))


@given(bodies, bodies)
def test_a_merge_is_the_least_change_that_makes_the_mirror_equal_the_listing(theirs, ours):
    listed = [Record(key, body["revision"], json.dumps(body)) for key, body in sorted(theirs.items())]
    respelt = {key: json.dumps(dict(reversed(body.items())), ensure_ascii=False) for key, body in ours.items()}
    found = merge(listed, respelt, lambda record, stored: record)
    added, changed, same = ({record.record_id for record in kind} for kind in (found.added, found.changed, found.same))
    assert added == theirs.keys() - ours.keys()
    assert found.removed == sorted(ours.keys() - theirs.keys())
    assert same == {key for key in ours if ours[key] == theirs.get(key)}
    assert changed == (ours.keys() & theirs.keys()) - same


def test_a_difference_is_divided_by_the_text_that_it_displaces():
    text = json.dumps("x" * (DISPLACED_CHARACTERS_MAX // 2))
    listed = [Record(key, 1, text if key in "bc" else "{}") for key in "abcdef"]
    stored = dict.fromkeys("bcdefgh", text)
    found = portions(merge(listed, stored, lambda record, stored: record), stored)
    ids = [["".join(getattr(it, "record_id", it) for it in kind) for kind in portion] for portion in found]
    assert ids == [["a", "de", "", "bc"], ["", "f", "g", ""], ["", "", "h", ""]]


positions = st.integers(0, 4)
checkpoints = st.builds(
    Checkpoint, st.just("c"), st.integers(1, 3), positions.map(cursor), st.just("digest"), st.just(0)
)


@settings(max_examples=400)
@given(st.none() | st.lists(positions, min_size=2, max_size=2), *[st.none() | checkpoints] * 2, *[st.booleans()] * 2)
def test_the_verdict_is_the_first_rule_that_matches(witness, checkpoint, receipt, horizon_lost, checkpoint_lost):
    position = witness and Position(*map(cursor, sorted(witness)))
    statuses = ["compatible", "history_incompatible"]
    seen = Diagnostics(
        consumer_id="c",
        active=True,
        baseline=cursor(0),
        high_watermark=cursor(4),
        checkpoint=checkpoint,
        checkpoint_status=statuses[checkpoint_lost] if checkpoint else "missing",
        pending_positions=None,
        witness_status=statuses[horizon_lost] if position else "not_provided",
    )
    check_diagnostics(seen, "c", position and position.horizon)
    at = checkpoint and checkpoint.cursor.sequence
    rules = {
        "history_incompatible": position and (horizon_lost or (checkpoint and checkpoint_lost)),
        "witness_missing": not position and checkpoint,
        "checkpoint_missing": position and receipt and not checkpoint,
        "checkpoint_ahead": position and checkpoint and at > min(witness),
        "checkpoint_rewound": position
        and checkpoint
        and receipt
        and (checkpoint.revision > receipt.revision and at < receipt.cursor.sequence),
    }
    halt = halt_for(seen, position, receipt)
    assert (halt and halt.reason) == next((reason for reason, matches in rules.items() if matches), None)
