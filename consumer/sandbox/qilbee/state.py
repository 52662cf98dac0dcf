"""Defines the server's credentials and all else that a backup holds, and one request's view of that state."""

from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256
from random import Random
from typing import Any, NamedTuple

import msgspec

from .store import Eligibility, Store, Writer
from .wire import Cursor, Scope, require

READ, WRITE, CHECKPOINT, REVIEW = "memory_read", "memory_write", "memory_checkpoint", "memory_review"
ADMIN = "credential_admin"
ADMINISTRATOR_ID = "00000000-0000-4000-8000-000000000001"
EVERY_SCOPE: dict[str, Any] = {
    "version": "company_scopes_v1",
    "projects": {"mode": "all"},
    "agents": {"mode": "all"},
    "missions": {"mode": "all"},
    "allow_unassigned_mission": True,
    "visibilities": ["private", "shared"],
}


class Credential(msgspec.Struct, frozen=True):
    id: str
    tenant: str
    subject: str
    capabilities: tuple[str, ...]
    grants: tuple[Scope, ...] | None  # None means that the policy decides
    policy: dict[str, Any]
    issued_at_millis: int
    expires_at_millis: int | None

    @property
    def author(self) -> bytes:
        return msgspec.json.encode({"credential_id": self.id, "subject_id": self.subject})

    def is_valid(self, now: int) -> bool:
        return self.expires_at_millis is None or now < self.expires_at_millis

    def allows(self, capabilities: tuple[str, ...], scope: Scope) -> bool:
        granted = self._policy_allows(scope) if self.grants is None else scope in self.grants
        return granted and all(capability in self.capabilities for capability in capabilities)

    def _policy_allows(self, scope: Scope) -> bool:
        policy = self.policy
        names = {"projects": scope.project_id, "agents": scope.agent_id, "missions": scope.mission_id}
        return scope.visibility in policy["visibilities"] and all(
            policy["allow_unassigned_mission"] if name is None else name in policy[part].get("ids", [name])
            for part, name in names.items()
        )

    def describe(self) -> dict[str, Any]:
        """Returns the credential as the identity route shows it."""
        spec: dict[str, Any] = {
            "subject_id": self.subject,
            "capabilities": self.capabilities,
            "expires_at_millis": self.expires_at_millis,
            "grants": self.grants or [],
        }
        if self.grants is None:
            spec["scope_policy"] = self.policy
        issued = {
            "revision": 1,
            "action": "issued",
            "actor_id": ADMINISTRATOR_ID,
            "at_millis": self.issued_at_millis,
        }
        return {
            "id": self.id,
            "tenant_id": self.tenant,
            "revision": 1,
            "revoked_at_millis": None,
            "spec": spec,
            "history": [issued],
        }


class Address(NamedTuple):
    """Identifies a partition."""

    tenant: str
    scope: Scope
    owner: str | None

    @classmethod
    def of(cls, tenant: str, subject: str, scope: Scope) -> "Address":
        return cls(tenant, scope, subject if scope.visibility == "private" else None)


class Checkpoint(msgspec.Struct, frozen=True):
    schema_version: int
    consumer_id: str
    revision: int
    cursor: Cursor
    author: msgspec.Raw
    updated_at_millis: int
    checkpoint_digest: str


class Receipts(dict[tuple[Address, str, type, str], tuple[object, bytes]]):
    """Holds each command and its answer, by partition, subject, route and idempotency key."""


ConsumerAddress = tuple[Address, str, str]  # partition, subject and consumer_id


@dataclass
class Progress:
    """Holds the consumers' checkpoints and receipts. A restore with `keep_checkpoints` leaves these unchanged."""

    checkpoints: dict[ConsumerAddress, Checkpoint] = field(default_factory=dict)
    recoveries: dict[tuple[ConsumerAddress, int], bytes] = field(default_factory=dict)
    receipts: Receipts = field(default_factory=Receipts)

    def copy(self) -> "Progress":
        return Progress(self.checkpoints.copy(), self.recoveries.copy(), Receipts(self.receipts))


@dataclass
class State:
    """Holds everything that a backup saves."""

    credentials: dict[str, Credential] = field(default_factory=dict)
    stores: dict[Address, Store] = field(default_factory=dict)
    receipts: Receipts = field(default_factory=Receipts)
    progress: Progress = field(default_factory=Progress)

    def copy(self) -> "State":
        stores = {address: store.copy() for address, store in self.stores.items()}
        return State(self.credentials.copy(), stores, Receipts(self.receipts), self.progress.copy())

    def store(self, address: Address, random: Random) -> Store:
        if address not in self.stores:
            self.stores[address] = Store(random)
        return self.stores[address]


@dataclass
class Limits:
    read_slots: int = 2
    read_seconds: float = 0  # how long a batch read holds its slot
    dependency_lookups: int = 4096
    dependency_bytes: int = 16 << 20
    batch_bytes: int = 8 << 20


class Call:
    """A request that has passed the checks which all scoped routes share."""

    def __init__(
        self, state: State, limits: Limits, random: Random, credential: Credential, scope: Scope, now: int
    ) -> None:
        self.state = state
        self.limits = limits
        self.credential = credential
        self.now = now
        self.address = Address.of(credential.tenant, credential.subject, scope)
        self.store = state.store(self.address, random)
        self._random = random

    def writer(self) -> Writer:
        return Writer(self.store, self._random, self.credential.author, self.now)

    def eligibility(self) -> Eligibility:
        limits = self.limits
        return Eligibility(self.store.records, self.now, limits.dependency_lookups, limits.dependency_bytes)

    def answer(self, version: int, **members: Any) -> bytes:
        return msgspec.json.encode({"contract_version": version, "scope": self.address.scope, **members})

    def perform_once(self, receipts: Receipts, key: str, command: object, perform: Callable[[], bytes]) -> bytes:
        """Performs a command, or repeats its first answer if the key was used before. A failure uses no key."""
        slot = (self.address, self.credential.subject, type(command), key)
        if slot not in receipts:
            receipts[slot] = (command, perform())
        first_command, answer = receipts[slot]
        require(first_command == command, "idempotency_conflict")
        return answer


def digest_of(value: object) -> str:
    return sha256(msgspec.json.encode(value)).hexdigest()


def receipt(version: int, key: str, *, with_digest: bool = True, **members: Any) -> bytes:
    """Returns the answer to a command. With `with_digest`, the receipt includes its own digest."""
    body = {"contract_version": version, "idempotency_key": key, **members}
    if with_digest:
        body["receipt_digest"] = digest_of(body)
    return msgspec.json.encode({"contract_version": version, "receipt": body})
