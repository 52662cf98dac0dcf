"""The routes that need a writer's key."""

from collections.abc import Mapping

from msgspec import Raw, Struct

from consumer.errors import Blocked, Misconfigured
from consumer.losses import Kind, Why, Write
from consumer.sources.qilbeedb import wire
from consumer.sources.qilbeedb.api import Refused
from consumer.sources.qilbeedb.setup import credential_of, lacking
from consumer.sources.qilbeedb.source import Qilbee

NEEDS: Mapping[Kind, tuple[str, ...]] = {
    "creates": ("memory_read", "memory_write"),  # a derive reads its sources
    "updates": ("memory_write",),
    "reviews": ("memory_review",),
    "deletes": ("memory_write",),
}


class Reviewed(Struct):
    reviewed_at_millis: wire.Millis


class Receipt(Struct):
    record_id: str
    revision: wire.Count
    committed_at_millis: wire.Millis = 0
    review: Reviewed | None = None

    @property
    def at_millis(self) -> int:
        return self.review.reviewed_at_millis if self.review else self.committed_at_millis


class Receipted(Struct):
    receipt: Receipt


class ReviewState(Struct):
    revision: wire.Count
    deleted: bool


class Stated(Struct):
    state: ReviewState


async def own_credential(source: Qilbee) -> wire.Credential:
    """Another tenant's key, or for a private scope another subject's, would write to some other partition."""
    credential, binding = await credential_of(source.client.api), source.binding
    owner = {"tenant_id": credential.tenant_id}
    owner |= {"subject_id": credential.spec.subject_id} if binding["visibility"] == "private" else {}
    for field, theirs in owner.items():
        if theirs != binding[field]:
            raise Misconfigured(
                f"The key has {field} {theirs!r}, and the stream {binding[field]!r}. Name another with --key-file."
            )
    return credential


class WriteClient:
    def __init__(self, source: Qilbee) -> None:
        self._source, self._api, self._reviews = source, source.client.api, False

    async def identify(self) -> tuple[str, Mapping[Kind, str]]:
        try:
            credential = await own_credential(self._source)
        except Blocked as blocked:
            raise unusable(blocked) from None
        lacks = {kind: names for kind, needed in NEEDS.items() if (names := lacking(credential, needed))}
        self._reviews = "reviews" not in lacks
        return credential.spec.subject_id, lacks

    async def send(self, write: Write) -> Receipt | Why:
        route = "review" if write.kind == "reviews" else "command"
        try:
            return (await self._api.call(route, Raw(write.command), Receipted))[0].receipt
        except Blocked as blocked:
            raise unusable(blocked) from None
        except Refused as refusal:
            if refusal.code in ("revision_conflict", "record_not_found"):
                return "source_changed" if write.kind == "creates" else "changed"
            if refusal.code == "idempotency_conflict":
                return "already_sent"
            return "too_large" if refusal.status == 413 else "refused"

    async def revision_of(self, record_id: str) -> int | None:
        """None if the key may not ask, or there is nothing to write to."""
        if not self._reviews:
            return None
        body = {"contract_version": 1, "scope": self._source.client.scope, "record_id": record_id}
        try:
            state = (await self._api.call("review_state", body, Stated))[0].state
        except Blocked as blocked:
            raise unusable(blocked) from None
        except Refused:
            return None
        return None if state.deleted else state.revision


def unusable(blocked: Blocked) -> Misconfigured:
    """The stream's own key is not at fault, so the advice for a blocked stream would mislead."""
    return Misconfigured(f"{blocked.message} Name a writer's key for this scope with --key-file or --key-env.")
