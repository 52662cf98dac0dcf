"""The one comparison behind load, verify and reconcile: a part of the listing against the mirror's rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from consumer.model import Record, same_content

DISPLACED_CHARACTERS_MAX = 2**19


class Difference(NamedTuple):
    added: list[Record]
    changed: list[Record]
    removed: list[str]
    same: list[Record]


def merge(
    listed: Sequence[Record], stored: Mapping[str, str], revise: Callable[[Record, str | None], Record]
) -> Difference:
    """Compares content, since after a restore one revision can name two bodies.

    Every `stored` row that is not listed is removed, so pass only those that the listing is complete for.
    """
    found = Difference([], [], [], [])
    for record in listed:
        text = stored.get(record.record_id)
        wanted = revise(record, text)
        kind = found.added if text is None else found.same if same_content(text, wanted.json) else found.changed
        kind.append(wanted)
    if len(stored) > len(found.changed) + len(found.same):
        found.removed.extend(sorted(stored.keys() - {record.record_id for record in listed}))
    return found


def portions(found: Difference, stored: Mapping[str, str]) -> Iterator[Difference]:
    """Divides it by the text that it displaces, of which judging and keeping each make several copies."""
    portion, size = Difference(found.added, [], [], found.same), 0
    changed = {record.record_id: record for record in found.changed}
    for key in [*changed, *found.removed]:
        if size >= DISPLACED_CHARACTERS_MAX:
            yield portion
            portion, size = Difference([], [], [], []), 0
        if key in changed:
            portion.changed.append(changed[key])
        else:
            portion.removed.append(key)
        size += len(stored[key])
    yield portion
