"""What the mirror holds for a refresh, given a listing or events. Pure functions."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from consumer.model import Change, Record, Step
from consumer.ports import Bookkeeping
from consumer.sources.steamcall.wire import Event, Refresh, millis

UNFINISHED, TERMINAL = 0, 1
"""SteamCall has no revisions, so these stand in."""

decode = msgspec.json.Decoder(Refresh).decode
encode = msgspec.json.Encoder().encode


def as_record(refresh: Refresh) -> Record:
    return Record(
        refresh.refresh_id,
        TERMINAL if refresh.terminal else UNFINISHED,
        encode(refresh).decode(),
        kind=refresh.state,
        text=refresh.outcome or refresh.state or "history_unavailable",
        created_at_millis=millis(refresh.created_at) if refresh.created_at else None,
        modified_at_millis=millis(refresh.updated_at) if refresh.updated_at else None,
    )


def parse(text: str) -> Record:
    return replace(as_record(decode(text)), json=text)


def revise(listed: Record, stored: str | None) -> Record:
    """Only another outcome replaces a terminal row. Times do not: an event knows fewer of them than a listing."""
    if stored is None or not (ours := decode(stored)).terminal:
        return listed
    theirs = decode(listed.json)
    differs = theirs.terminal and theirs.outcome and (theirs.state, theirs.outcome) != (ours.state, ours.outcome)
    return listed if differs else parse(stored)


def after_event(event: Event, ours: Refresh | None) -> Refresh | None:
    """None if the event repeats what we hold, or is older. Deliveries come in any order."""
    result, at = event.data, event.occurred_at
    if ours and ours.terminal:
        repeats = (ours.state, ours.outcome) == (result.state, result.outcome)
        if repeats or (ours.outcome and ours.completed_at and millis(ours.completed_at) > millis(at)):
            return None if ours.history_available else replace(ours, history_available=True)
    return Refresh(
        refresh_id=result.refresh_id,
        state=result.state,
        outcome=result.outcome,
        created_at=ours.created_at if ours else None,
        updated_at=at,
        completed_at=at,
        history_available=True,
    )


def step_of(events: Sequence[Event], mirror: Bookkeeping) -> Step:
    """Each event counts once, by its id, however often and by whichever way it comes."""
    seen = mirror.seen([event.id for event in events])
    stored = mirror.texts(mirror.held({event.data.refresh_id for event in events if event.id not in seen}))
    puts: dict[str, Refresh] = {}
    changes = []
    for event in events:
        if event.id in seen:
            continue
        seen.add(event.id)
        key = event.data.refresh_id
        changes.append(Change(event.id, event.type, key, TERMINAL, millis(event.occurred_at)))
        if refresh := after_event(event, puts.get(key) or (decode(stored[key]) if key in stored else None)):
            puts[key] = refresh
    mirror.add_seen([change.id for change in changes])
    return Step(puts=[as_record(put) for put in puts.values()], changes=changes)
