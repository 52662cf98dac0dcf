"""Everything that a backup holds, and one request's view of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256
from random import Random
from typing import Any, NamedTuple

import msgspec

from .errors import require
from .keys import Credential
from .records import Eligibility
from .store import Store, Writer
from .wire import Cursor, Scope


class Address(NamedTuple):
    """Names a partition."""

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
    """The command and its answer, by partition, subject, route and idempotency key."""


ConsumerAddress = tuple[Address, str, str]  # partition, subject and consumer_id


@dataclass
class Progress:
    """What consumers have stored. A partial restore leaves this part alone."""

    checkpoints: dict[ConsumerAddress, Checkpoint] = field(default_factory=dict)
    recoveries: dict[tuple[ConsumerAddress, int], bytes] = field(default_factory=dict)
    receipts: Receipts = field(default_factory=Receipts)

    def copy(self) -> "Progress":
        return Progress(self.checkpoints.copy(), self.recoveries.copy(), Receipts(self.receipts))


@dataclass
class State:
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
    read_seconds: float = 0  # for which a batch read holds its slot
    dependency_lookups: int = 4096
    dependency_bytes: int = 16 << 20
    batch_bytes: int = 8 << 20


class Call:
    """A request that has passed the checks common to the scoped routes."""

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

    def once(self, receipts: Receipts, key: str, command: object, perform: Callable[[], bytes]) -> bytes:
        """Perform a command, or repeat its first answer. A failure leaves the key unused."""
        slot = (self.address, self.credential.subject, type(command), key)
        if slot not in receipts:
            receipts[slot] = (command, perform())
        first_command, answer = receipts[slot]
        require(first_command == command, "idempotency_conflict")
        return answer


def digest_of(value: object) -> str:
    return sha256(msgspec.json.encode(value)).hexdigest()


def receipt(version: int, key: str, *, sealed: bool = True, **members: Any) -> bytes:
    """The answer to a command; a sealed one carries its own digest."""
    body = {"contract_version": version, "idempotency_key": key, **members}
    if sealed:
        body["receipt_digest"] = digest_of(body)
    return msgspec.json.encode({"contract_version": version, "receipt": body})
