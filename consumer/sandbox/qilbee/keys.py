"""Credentials, and what each one allows."""

from typing import Any

import msgspec

from .wire import Scope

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
    grants: tuple[Scope, ...] | None  # None leaves it to the policy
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
