"""Applies the rule for derived records, whose end the feed never announces.

A derived record stays only while the mirror has each of its sources at exactly the cited revision. It expires with the
earliest of them. Both rules carry down through every generation.
"""

from collections.abc import Collection, Iterator
from itertools import groupby

from consumer.store.records import Records

CHUNK = 500


Expiries = dict[str, int | None]


def check_descendants(records: Records, moved: list[str], derived: list[str]) -> Iterator[tuple[list[str], Expiries]]:
    """Checks the `derived` rows and all that descend from `moved`, and yields what `check` finds in each chunk.

    The caller must remove those rows, or change their expiry, before it asks for the next chunk.
    """
    if not records.has_any("witness_links"):
        return
    work = [dependents(records, moved), (derived[i : i + CHUNK] for i in range(0, len(derived), CHUNK))]
    while work:
        if (chunk := next(work[-1], None)) is None:
            work.pop()
            continue
        broken, retimed = check(records, chunk)
        yield broken, retimed
        if broken or retimed:
            work.append(dependents(records, [*broken, *retimed]))


def check(records: Records, ids: list[str]) -> tuple[list[str], Expiries]:
    """Returns the rows that have lost a source, and the new expiry of each row whose inherited expiry has changed."""
    links = records.sql.rows(
        """SELECT l.record_id, d.valid_until_millis, d.expires_at_millis, l.revision = s.revision,
        s.expires_at_millis FROM witness_links l
        JOIN witness_records d ON d.stream_id = l.stream_id AND d.record_id = l.record_id
        LEFT JOIN witness_records s ON s.stream_id = l.stream_id AND s.record_id = l.source_id
        WHERE l.stream_id = ? AND l.record_id = ANY(?) ORDER BY l.record_id""",
        [records.stream_id, ids],
    )
    broken: list[str] = []
    retimed: Expiries = {}
    for (record_id, own, stored), group in groupby(links, lambda link: link[:3]):
        intact, inherited = zip(*(link[3:] for link in group), strict=True)
        expiry = min((at for at in (own, *inherited) if at is not None), default=None)
        if not all(intact):
            broken.append(record_id)
        elif expiry != stored:
            retimed[record_id] = expiry
    return broken, retimed


def set_expiries(records: Records, expiries: Expiries) -> None:
    """Stores these expiries, with one statement for each distinct time."""
    by_expiry: dict[int | None, list[str]] = {}
    for record_id, expiry in expiries.items():
        by_expiry.setdefault(expiry, []).append(record_id)
    for expiry, alike in by_expiry.items():
        records.sql.run(
            "UPDATE witness_records SET expires_at_millis = ? WHERE stream_id = ? AND record_id = ANY(?)",
            [expiry, records.stream_id, alike],
        )


def dependents(records: Records, ids: list[str]) -> Iterator[list[str]]:
    """Yields, in chunks, the records that cite one of these ids. The caller may remove them meanwhile."""
    links = "FROM witness_links WHERE stream_id = ? AND source_id"
    while ids:
        found = records.sql.rows(
            f"SELECT source_id, record_id {links} = ANY(?) ORDER BY source_id, record_id LIMIT {CHUNK}",
            [records.stream_id, ids],
        )
        if found:
            yield [record_id for _, record_id in found]
        if len(found) < CHUNK:
            return
        source_id, after = found[-1]
        ids = [later for later in ids if later > source_id]
        while rest := records.sql.rows(
            f"SELECT record_id {links} = ? AND record_id > ? ORDER BY record_id LIMIT {CHUNK}",
            [records.stream_id, source_id, after],
        ):
            yield [record_id for (record_id,) in rest]
            [after] = rest[-1]


def after(records: Records, record_id: str) -> list[str]:
    """Returns the ids of the next derived rows after this one, in id order."""
    found = records.sql.rows(
        f"""SELECT DISTINCT record_id FROM witness_links WHERE stream_id = ? AND record_id > ?
        ORDER BY record_id LIMIT {CHUNK * 4}""",
        [records.stream_id, record_id],
    )
    return [row[0] for row in found]


def ancestry(records: Records, ids: Collection[str]) -> set[str]:
    """Returns these ids together with those of all their stored ancestors."""
    found, newest = set(ids), list(ids)
    while newest:
        query = "SELECT source_id FROM witness_links WHERE stream_id = ? AND record_id = ANY(?)"
        newest = sorted({row[0] for row in records.sql.rows(query, [records.stream_id, newest])} - found)
        found.update(newest)
    return found
