"""Imitates a QilbeeDB 0.14 server: its keys, the checks that every route shares, and backup and restore."""

import time
from collections.abc import Callable, Iterable, Mapping
from random import Random
from typing import Any, ClassVar

import msgspec

from ..service import Refusal, Reply, Request, Service, new_secret, new_uuid
from . import routes
from .partition import Partition
from .state import ADMIN, CHECKPOINT, EVERY_SCOPE, READ, REVIEW, WRITE, Address, Call, Credential, Limits, State
from .wire import ERRORS, Scope, Visibility, refusal, require

__all__ = ["SUBJECT", "TENANT", "Partition", "Qilbee"]


VERSION = "0.14.0"
TENANT, SUBJECT = "acme", "search-service"
HEADERS = {
    "content-type": "application/json",
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
}


class Qilbee(Service):
    """A stand-in QilbeeDB server, which threads can share.

    The same seed and clock always give the same answers. The clock returns Unix seconds.
    """

    STATUSES: ClassVar[Mapping[str, int]] = {code: status for code, (status, _) in ERRORS.items()}

    def __init__(self, clock: Callable[[], float] = time.time, seed: int = 0) -> None:
        super().__init__(clock)
        self.random = Random(seed)  # It is not in the state, since a restore must not repeat ids or nonces.
        self.state = State()
        self.limits = Limits()
        self.routes = routes.METHODS.copy()  # delete a path to imitate an older build
        self.peak_batch_reads = 0  # a read that was refused because no slot was free counts too
        self.seconds_two_slots_held = 0.0
        self._batch_reads, self._slots_changed_at = 0, 0.0
        self.key = self.issue_key()
        self.writer_key = self.issue_key(capabilities=(READ, WRITE, CHECKPOINT, REVIEW))
        self.writer_id = self.state.credentials[self.writer_key].id

    def issue_key(
        self,
        *,
        tenant: str = TENANT,
        subject: str = SUBJECT,
        capabilities: Iterable[str] = (READ, CHECKPOINT),
        grants: Iterable[Mapping[str, str | None]] | None = None,
        policy: Mapping[str, Any] | None = None,
        expires_at_millis: int | None = None,
    ) -> str:
        """Creates a key and returns it.

        `grants` lists the scopes that it may use, as they appear on the wire. Without `grants`, it has a scope policy
        that allows every scope, and `policy` replaces members of that policy.
        """
        scopes = None if grants is None else tuple(msgspec.convert(grant, Scope) for grant in grants)
        with self.lock:
            credential_id = new_uuid(self.random)
            key = f"qdb1_{credential_id.replace('-', '')}_{new_secret(self.random)}"
            self.state.credentials[key] = Credential(
                credential_id,
                tenant,
                subject,
                tuple(capabilities),
                scopes,
                EVERY_SCOPE | dict(policy or {}),
                self.now_millis(),
                expires_at_millis,
            )
        return key

    def issue_admin_key(self, tenant: str = TENANT) -> str:
        """Creates a key that can list the tenant's workspaces but cannot use any scope."""
        return self.issue_key(tenant=tenant, subject="administrator", capabilities=(ADMIN,), grants=())

    def revoke_key(self, key: str) -> None:
        with self.lock:
            self.state.credentials.pop(key, None)

    def partition(
        self,
        project_id: str = "shop",
        agent_id: str = "clerk",
        visibility: Visibility = "shared",
        mission_id: str | None = None,
        *,
        tenant: str = TENANT,
        subject: str = SUBJECT,
    ) -> Partition:
        scope = Scope(project_id=project_id, mission_id=mission_id, agent_id=agent_id, visibility=visibility)
        return Partition(self, Address.of(tenant, subject, scope), subject)

    def backup(self) -> State:
        with self.lock:
            return self.state.copy()

    def restore(self, backup: State, keep_checkpoints: bool = False) -> None:
        """Restores a backup, which can be restored again later.

        With `keep_checkpoints`, the present checkpoints stay, so they may point into another history.
        """
        with self.lock:
            present, self.state = self.state, backup.copy()
            if keep_checkpoints:
                self.state.progress = present.progress

    def route_of(self, path: str) -> str:
        parent, _, name = path.rpartition("/")
        is_record = path not in self.routes and name and f"{parent}/{{id}}" == routes.RECORD
        return routes.RECORD if is_record else path

    def error_reply(self, refusal: Refusal) -> Reply:
        body = msgspec.json.encode({"contract_version": 1, "error": refusal.error})
        return Reply(refusal.status, HEADERS.copy(), body)

    def answer(self, request: Request) -> Reply:
        path = self.route_of(request.path)
        require(path in self.routes, "not_found")
        require(request.method == self.routes[path], "method_not_allowed")
        if path in routes.SCOPED:
            delay = self.limits.read_seconds if path == routes.BATCH else 0
            return Reply(200, HEADERS.copy(), self._answer_scoped(path, request), delay=delay)
        return Reply(200, HEADERS.copy(), msgspec.json.encode(self._answer_unscoped(path, request)))

    def _answer_unscoped(self, path: str, request: Request) -> dict[str, Any]:
        if path == routes.HEALTH:
            return {"contract_version": 1, "status": "healthy", "version": VERSION}
        if path == routes.OPENAPI:
            info = {"title": "QilbeeDB Platform API", "version": VERSION}
            paths: dict[str, Any] = {path: {method.lower(): {}} for path, method in self.routes.items()}
            return {"openapi": "3.1.0", "info": info, "paths": paths}
        credential = self._authenticate(request, self.now_millis())
        if path == routes.IDENTITY:
            return {"contract_version": 1, "credential": credential.describe()}
        if path == routes.WORKSPACES:
            require(ADMIN in credential.capabilities, "forbidden")
            asked = routes.parse_workspaces(request)
            require(asked.contract_version == 1, "unsupported_contract_version")
            self._take_slot(request)
            return routes.list_workspaces(self.state, credential.tenant, asked)
        require(READ in credential.capabilities, "forbidden")
        return {"execution_limits": {"max_concurrent_retrievals": self.limits.read_slots}}

    def _answer_scoped(self, path: str, request: Request) -> bytes:
        route, now = routes.SCOPED[path], self.now_millis()
        credential = self._authenticate(request, now)
        parsed = routes.parse(route, request)
        if path.startswith(routes.V1):
            require(parsed.contract_version == 1, "unsupported_contract_version")
        else:
            require(parsed.contract_version == 2)
        parsed.scope.check()
        require(credential.allows(routes.capabilities_for(route, parsed), parsed.scope), "forbidden")
        if path == routes.BATCH:
            self._take_slot(request)
        return route.handler(Call(self.state, self.limits, self.random, credential, parsed.scope, now), parsed)

    def _authenticate(self, request: Request, now: int) -> Credential:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        credential = self.state.credentials.get(key)
        if scheme.lower() != "bearer" or credential is None or not credential.is_valid(now):
            raise refusal("unauthorized")
        return credential

    def _take_slot(self, request: Request) -> None:
        self.peak_batch_reads = max(self.peak_batch_reads, self._batch_reads + 1)
        require(self._batch_reads < self.limits.read_slots, "retrieval_busy")
        self._count_slots(1)
        request.held.callback(self._count_slots, -1)

    def _count_slots(self, change: int) -> None:
        with self.lock:
            now = self.clock()
            if self._batch_reads >= 2:
                self.seconds_two_slots_held += now - self._slots_changed_at
            self._batch_reads, self._slots_changed_at = self._batch_reads + change, now
