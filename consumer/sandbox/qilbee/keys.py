"""Credentials, and what each one allows."""

from typing import Any

import msgspec

from .wire import Scope

READ, WRITE, CHECKPOINT, REVIEW = "memory_read", "memory_write", "memory_checkpoint", "memory_review"
ADMINISTRATOR_ID = "00000000-0000-4000-8000-000000000001"
EVERY_SCOPE = {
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
    grants: tuple[Scope, ...] | None  # None stands for a policy that allows every scope
    issued_at_millis: int
    expires_at_millis: int | None

    @property
    def author(self) -> bytes:
        return msgspec.json.encode({"credential_id": self.id, "subject_id": self.subject})

    def is_valid(self, now: int) -> bool:
        return self.expires_at_millis is None or now < self.expires_at_millis

    def allows(self, capabilities: tuple[str, ...], scope: Scope) -> bool:
        granted = self.grants is None or scope in self.grants
        return granted and all(capability in self.capabilities for capability in capabilities)

    def describe(self) -> dict[str, Any]:
        spec: dict[str, Any] = {
            "subject_id": self.subject,
            "capabilities": self.capabilities,
            "expires_at_millis": self.expires_at_millis,
            "grants": self.grants or [],
        }
        if self.grants is None:
            spec["scope_policy"] = EVERY_SCOPE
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
