"""What setting up a stream asks of the server: a key's scopes, the routes, the clock, and a journal."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import msgspec

from consumer.errors import Misconfigured
from consumer.sources.qilbeedb import wire
from consumer.sources.qilbeedb.api import ROUTES, Api
from consumer.sources.qilbeedb.client import Client
from consumer.sources.qilbeedb.source import Qilbee

TO_FOLLOW = ("memory_read", "memory_checkpoint")
TO_ACTIVATE = ("memory_read", "memory_write")
NO_RECORD = "00000000-0000-4000-8000-000000000000"


class Selector(msgspec.Struct):
    mode: str
    ids: list[str] = []

    def choices(self, asked: str | None, option: str) -> list[str]:
        if asked is not None:
            return [asked] if self.mode == "all" or asked in self.ids else []
        if self.mode == "all":
            raise Misconfigured(f"This key is for any {option}, so name one with --{option}.")
        return self.ids


class Policy(msgspec.Struct):
    visibilities: list[str]
    allow_unassigned_mission: bool
    projects: Selector
    agents: Selector
    missions: Selector


class Paths(msgspec.Struct):
    paths: dict[str, msgspec.Raw]


async def credential_of(api: Api) -> wire.Credential:
    return (await api.call("identity", None, wire.Identity))[0].credential


def lacking(credential: wire.Credential, needed: tuple[str, ...]) -> str:
    return " and ".join(name for name in needed if name not in credential.spec.capabilities)


def scopes_of(spec: wire.Spec, asked: Mapping[str, str | None]) -> list[dict[str, Any]]:
    """The key's scopes that have the fields asked for. A policy's open choices must be among those."""
    scopes = spec.grants if spec.scope_policy is None else allowed_by(spec.scope_policy, asked)
    found = map(msgspec.structs.asdict, dict.fromkeys(scopes))
    return [scope for scope in found if all(value in (None, scope[field]) for field, value in asked.items())]


def allowed_by(written: object, asked: Mapping[str, str | None]) -> list[wire.Scope]:
    try:
        policy = msgspec.convert(written, Policy)
    except msgspec.ValidationError:
        raise Misconfigured("The key has a kind of scope policy that is new to us. Write the config by hand.") from None
    open_ended = policy.projects.mode == policy.agents.mode == "all"
    if open_ended and asked["project_id"] is None and asked["agent_id"] is None:
        raise Misconfigured("This key is for any project and any agent, so name them with --project and --agent.")
    unassigned = asked["mission_id"] is None and policy.allow_unassigned_mission
    shared = asked["visibility"] is None and "shared" in policy.visibilities
    fields = product(
        policy.projects.choices(asked["project_id"], "project"),
        [None] if unassigned else policy.missions.choices(asked["mission_id"], "mission"),
        policy.agents.choices(asked["agent_id"], "agent"),
        ["shared"] if shared else policy.visibilities,
    )
    return [wire.Scope(*scope) for scope in fields]


async def missing_routes(api: Api) -> list[str]:
    """Builds with one version differ in their routes, so only the server's own list can say."""
    listed = (await api.call("openapi", None, Paths))[0].paths
    return [path for route, path in ROUTES.items() if route != "openapi" and path not in listed]


async def clock_skew(client: Client) -> float:
    """The seconds by which the server's clock is surely ahead of ours; negative if behind."""
    asked = client.api.now()
    theirs = (await client.read([NO_RECORD])).evaluated_at_millis / 1000
    return theirs - min(max(theirs, asked), client.api.now())


async def activate(source: Qilbee) -> tuple[int, bool]:
    """Returns the baseline, and whether the journal was active before."""
    credential, binding = await credential_of(source.client.api), source.binding
    # Another tenant's key, or for a private scope another subject's, would start some other journal.
    owner = {"tenant_id": credential.tenant_id}
    owner |= {"subject_id": credential.spec.subject_id} if binding["visibility"] == "private" else {}
    for field, theirs in owner.items():
        if theirs != binding[field]:
            raise Misconfigured(
                f"The key has {field} {theirs!r}, and the stream {binding[field]!r}. Name another with --key-file."
            )
    if lacks := lacking(credential, TO_ACTIVATE):
        raise Misconfigured(f"The key lacks {lacks}. Name a writer's key with --key-file or --key-env.")
    was_active = (await source.client.audit(None, None)).active
    return (await source.client.activate()).sequence, was_active
