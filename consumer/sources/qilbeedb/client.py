"""Calls QilbeeDB's routes for one scope and consumer id, and checks every answer."""

import contextlib
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from consumer.base import jsontext
from consumer.base.logs import unquoted
from consumer.base.runtime import monotonic
from consumer.errors import Blocked, TooLarge
from consumer.model import Record
from consumer.net import Response
from consumer.reasons import Reason
from consumer.sources import UNDECODABLE
from consumer.sources.qilbeedb import wire
from consumer.sources.qilbeedb.api import Api, OverBudget, RequestSize
from consumer.sources.qilbeedb.settings import QilbeeSettings
from consumer.sources.qilbeedb.wire import Checkpoint, Cursor, Diagnostics

S = TypeVar("S", bound=wire.Scoped)
PAGE_EVENTS_MAX = 256
READ_IDS_MAX = 100
SCAN_RECORDS_MAX = 1000
SCAN_KEYS_MAX = 10_000
NULL = msgspec.Raw(b"null")


class ReadTimes(NamedTuple):
    """The times at which a read was sent and first answered, on the monotonic clock."""

    asked_at: float
    answered_at: float


class Answer(NamedTuple):
    records: dict[str, Record | None]
    evaluated_at_millis: int
    size: int
    span: ReadTimes


async def credential_of(api: Api) -> wire.Credential:
    """Asks the server whose key this is, and what it may do."""
    return (await api.call("identity", None, wire.Identity))[0].credential


async def checked_credential(api: Api, settings: QilbeeSettings) -> wire.Credential:
    """Returns the key's credential. Raises `Blocked` unless it has the tenant and subject that the config names."""
    credential = await credential_of(api)
    theirs, ours = (credential.tenant_id, credential.spec.subject_id), (settings.tenant_id, settings.subject_id)
    if theirs != ours:
        said = "The key belongs to tenant {!r}, subject {!r}; the config names tenant {!r}, subject {!r}."
        raise Blocked(Reason.IDENTITY_MISMATCH, said.format(*theirs, *ours))
    return credential


class Client:
    def __init__(self, api: Api, scope: wire.Scope, consumer_id: str) -> None:
        self.api, self.scope, self.consumer_id = api, scope, consumer_id
        self.reads, self._scans = RequestSize(READ_IDS_MAX), RequestSize(SCAN_KEYS_MAX)
        self.strict = True  # Whether the next sign of a restart discards the reads before it. See `Horizon`.

    async def diagnose(self, witness: Cursor | None) -> tuple[Diagnostics, Response]:
        answer, response = await self._ask("diagnose", wire.Diagnosis, consumer_id=self.consumer_id, witness=witness)
        wire.check_diagnostics(answer.diagnostics, self.consumer_id, witness)
        return answer.diagnostics, response

    async def changes(self, after: Cursor, through: Cursor | None, limit: int) -> list[wire.FeedEntry]:
        """Returns the events after `after` and up to `through`.

        With no `through`, it reads towards the server's tip.
        """
        query = {"after": after, "through": through, "limit": limit}
        answer, _ = await self._ask("changes", wire.Changes, query=query)
        wire.check_page(answer.page, after, through or answer.page.high_watermark or after, limit)
        return answer.page.changes

    async def audit(self, after: Cursor | None, through: Cursor | None) -> wire.AuditPage:
        query = {"after": after, "through": through, "limit": PAGE_EVENTS_MAX}
        return (await self._ask("audit", wire.Audit, query=query))[0].audit

    async def activate(self) -> Cursor:
        return (await self._ask("activate", wire.Activation))[0].baseline

    def ids_per_read(self) -> int:
        return min(self.reads.work, self.reads.records())

    async def read(self, ids: Sequence[str]) -> Answer:
        """Reads the records with these distinct ids.

        If that is too much for the server or for us, it reads each half separately.
        """
        asked_at = monotonic()
        try:
            answer, response = await self._ask("batch", wire.Batch, version=1, record_ids=ids)
        except TooLarge as error:
            self._halve(self.reads, len(ids), error, ids[0])
            low, high = await self.read(ids[: len(ids) // 2]), await self.read(ids[len(ids) // 2 :])
            evaluated_at = max(low.evaluated_at_millis, high.evaluated_at_millis)
            return Answer(low.records | high.records, evaluated_at, low.size + high.size, low.span)
        entries = answer.batch.entries
        found = [None if entry.record == NULL else record_of(entry.record) for entry in entries]
        named = [record.record_id if record else key for key, record in zip(ids, found, strict=False)]
        wire.require([e.record_id for e in entries] == ids == named, "a batch read answers for other ids")
        self.reads.answered(len(found) - found.count(None), held_bytes(response))
        span = ReadTimes(asked_at, response.answered_at)
        size = held_bytes(response) + sum([len(record.text) for record in found if record])  # held beside its JSON
        return Answer(dict(zip(ids, found, strict=True)), answer.batch.evaluated_at_millis, size, span)

    async def query(self, after: str | None) -> tuple[list[Record], str | None, ReadTimes]:
        """Lists the next records in id order.

        Also returns the last id that the server scanned, which is None at the end.
        """
        while True:
            keys = self._scans.work
            limit = min(SCAN_RECORDS_MAX, keys, self._scans.records())
            asked_at, asked = monotonic(), {"after": after, "limit": limit, "scan_limit": keys}
            try:
                answer, response = await self._ask("query", wire.Query, version=1, filter=asked)
                break
            except TooLarge as error:
                too_many = keys if isinstance(error, OverBudget) else limit
                self._halve(self._scans, too_many, error, f"the next after {after or 'the start'}")
        records = [record_of(raw) for raw in answer.page.records]
        wire.check_listing(records, after, answer.page.next_after)
        self._scans.answered(len(records), held_bytes(response))
        return records, answer.page.next_after, ReadTimes(asked_at, response.answered_at)

    def command(self, current: Checkpoint | None, cursor: Cursor, **more: str) -> dict[str, Any]:
        """Builds the command that moves the checkpoint from `current` to `cursor`.

        All the consumers of a subject share one space of idempotency keys, so the key is a digest of the whole command.
        """
        command = {
            "contract_version": 2,
            "consumer_id": self.consumer_id,
            "expected_revision": current.revision if current else 0,
            "expected_checkpoint_digest": current and current.checkpoint_digest,
            "cursor": msgspec.to_builtins(cursor),
            **more,
        }
        return command | {"idempotency_key": hashlib.sha256(msgspec.json.encode(command)).hexdigest()}

    async def move_checkpoint(self, command: dict[str, Any]) -> tuple[Checkpoint, Response]:
        """Sends a commit or a recovery, and checks that the receipt is for that command."""
        route = "recover" if "evidence_ref" in command else "commit"
        answer, response = await self.api.call(route, {"scope": self.scope, "command": command}, wire.ReceiptAnswer)
        moved = answer.receipt.checkpoint
        wire.require(
            (moved.consumer_id, moved.revision, msgspec.to_builtins(moved.cursor))
            == (self.consumer_id, command["expected_revision"] + 1, command["cursor"]),
            "a checkpoint's receipt is for another command",
        )
        return moved, response

    async def recovery_receipt(self, revision: int) -> wire.Receipt:
        body = {
            "contract_version": 2,
            "scope": self.scope,
            "consumer_id": self.consumer_id,
            "revision": revision,
        }
        return (await self.api.call("recovery", body, wire.ReceiptAnswer))[0].receipt

    async def _ask(self, route: str, shape: type[S], version: int = 2, **fields: object) -> tuple[S, Response]:
        body = {"contract_version": version, "scope": self.scope, **fields}
        answer, response = await self.api.call(route, body, shape)
        wire.require(answer.scope == self.scope, f"an answer to {route} is for another scope")
        return answer, response

    def _halve(self, size: RequestSize, asked: int, error: TooLarge, first: str) -> None:
        """Halves the size of later requests. Raises if the request that was too much had only one record."""
        if asked == 1:
            raise wire.violation(f"even one record ({first}) is too much to read. {error.message.rstrip('.')}")
        size.refused(asked)


def record_of(raw: msgspec.Raw) -> Record:
    """Parses one record of an answer. If it is malformed, the error names its id where possible."""
    try:
        return wire.parse(str(raw, "utf-8"))
    except UNDECODABLE as error:
        name = "with no id"
        with contextlib.suppress(*UNDECODABLE):
            name = repr(jsontext.decode(bytes(raw), wire.Named, depth=1).record_id[:36])
        raise wire.violation(f"in record {name}, {unquoted(error)}. Correct or delete it on the server") from None


def held_bytes(response: Response) -> int:
    """Estimates the memory that an answer will take.

    Text beyond ASCII takes about three times its size, as strings and in the search index.
    """
    return len(response.body) * (1 if response.body.isascii() else 3)
