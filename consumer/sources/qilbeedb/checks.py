"""Whether an answer keeps the contract. Each is checked whole before any of it is used."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from consumer.errors import Halt
from consumer.model import Record
from consumer.reasons import Reason
from consumer.sources.qilbeedb.wire import ChangesPage, Cursor, Diagnostics

HEX_AS_ZERO = bytes.maketrans(b"123456789abcdef", b"0" * 15)
ID, DIGEST = b"00000000-0000-0000-0000-000000000000", b"0" * 64


def violation(what: str) -> Halt:
    return Halt(Reason.PROTOCOL_VIOLATION, f"The server broke its contract: {what}.")


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise violation(otherwise)


def all_like(shape: bytes, values: Sequence[str]) -> bool:
    """Whether each has that shape, with a lower-case hex digit for each 0."""
    return ",".join([*values, ""]).encode().translate(HEX_AS_ZERO) == (shape + b",") * len(values)


def one_history(cursors: Iterable[Cursor]) -> bool:
    return len({(cursor.journal_id, cursor.generation) for cursor in cursors}) == 1


def check_page(page: ChangesPage, after: Cursor, through: Cursor, limit: int) -> None:
    where = f"the page after position {after.sequence}"
    cursors = [entry.cursor for entry in page.changes]
    last = min(after.sequence + limit, through.sequence)
    require(page.active and page.high_watermark == through, f"{where} has another fence than we asked for")
    require(
        [cursor.sequence for cursor in cursors] == list(range(after.sequence + 1, last + 1)),
        f"{where} does not hold each position up to {last} once, in order",
    )
    end = cursors[-1] if cursors else after
    require(one_history([after, through, *cursors]), f"{where} mixes journals")
    require(page.next_cursor == end, f"{where} has a next_cursor that is not its last event's")
    require(page.complete == (last == through.sequence) == (end == through), f"{where} misstates its end")
    require(all_like(DIGEST, [cursor.prefix_digest for cursor in cursors]), f"{where} has a malformed digest")
    require(all_like(ID, [entry.change.record_id for entry in page.changes]), f"{where} has a malformed id")


def check_listing(records: Sequence[Record], after: str | None, next_after: str | None) -> None:
    ids = [record.record_id for record in records]
    where = f"the listing after {after or 'its start'}"
    require(all_like(ID, ids if next_after is None else [*ids, next_after]), f"{where} has a malformed id")
    require(all(low < high for low, high in pairwise([after or "", *ids])), f"{where} is out of order")
    if next_after is not None:
        require(next_after > (after or "") and next_after >= max(ids, default=""), f"{where} does not advance")


def check_diagnostics(seen: Diagnostics, consumer_id: str, witness: Cursor | None) -> None:
    tip, checkpoint = seen.high_watermark, seen.checkpoint
    require(seen.consumer_id == consumer_id, "a diagnose speaks of another consumer")
    require(seen.active == (tip is not None) == (seen.baseline is not None), "a diagnose misstates its tip")
    require((checkpoint is None) == (seen.checkpoint_status == "missing"), "a diagnose misstates its checkpoint")
    require((witness is None) == (seen.witness_status == "not_provided"), "a diagnose ignores our witness")
    if tip:
        require(tip.sequence < 2**64 and all_like(DIGEST, [tip.prefix_digest]), "a tip is malformed")
    vouched = [(witness, seen.witness_status), (checkpoint and checkpoint.cursor, seen.checkpoint_status)]
    for cursor, status in vouched:
        if cursor and status == "compatible":
            on_the_way = tip and one_history([cursor, tip]) and (cursor.sequence < tip.sequence or cursor == tip)
            require(
                on_the_way,
                f"a diagnose calls position {cursor.sequence} compatible, though its tip rules it out",
            )
