"""Finds out what a key may do and which scopes it can read, for `init`, `doctor` and the members of groups."""

import re
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import msgspec

from consumer.base.files import Key
from consumer.config import BaseStream
from consumer.config.settings import ScopeFields
from consumer.errors import Blocked, Misconfigured
from consumer.net import Network
from consumer.reasons import Reason
from consumer.registry import Asked, Table
from consumer.sources.qilbeedb import wire
from consumer.sources.qilbeedb.api import Api
from consumer.sources.qilbeedb.client import checked_credential, credential_of
from consumer.sources.qilbeedb.settings import QilbeeGroup, QilbeeSettings, QilbeeStream

TO_FOLLOW = ("memory_read", "memory_checkpoint")
TO_ACTIVATE = ("memory_read", "memory_write")
NO_SUCH_SCOPE = (
    "The key has no such scope. Check --project, --agent, --mission and --visibility, or have it granted one."
)


class Selector(msgspec.Struct):
    """The projects, agents or missions that a scope policy allows."""

    mode: str
    ids: list[str] = []

    def allows(self, name: str) -> bool:
        return self.mode == "all" or name in self.ids

    def choices(self, asked: str | None, option: str) -> list[str]:
        """Returns the ids to write streams for: the one asked for, or else all that the policy lists."""
        if asked is not None:
            return [asked] if self.allows(asked) else []
        if self.mode == "all":
            raise Misconfigured(f"This key is for any {option}, so name one with --{option}.")
        return self.ids


class Policy(msgspec.Struct):
    visibilities: list[str]
    allow_unassigned_mission: bool
    projects: Selector
    agents: Selector
    missions: Selector


async def identify_key(network: Network, connection: Table) -> tuple[wire.Spec, Table]:
    """Checks that the key can follow a stream.

    Returns what it may do, and `connection` with its tenant and subject added.
    """
    remote = BaseStream.from_options({"api_key_env": QilbeeStream.model_fields["api_key_env"].default} | connection)
    key, endpoint = Key(remote.api_key_file, remote.api_key_env), remote.endpoint()
    credential = await credential_of(Api(network, endpoint, key))
    if lacks := lacking(credential, TO_FOLLOW):
        raise Blocked(Reason.UNAUTHORIZED, f"The key lacks {lacks}.")
    owner = {"tenant_id": credential.tenant_id, "subject_id": credential.spec.subject_id}
    return credential.spec, connection | {"url": remote.url} | owner


async def discover(network: Network, connection: Table, asked: Asked) -> list[tuple[str, Table]]:
    """Returns the settings of one stream for each of the key's scopes, with words for its name."""
    spec, shared = await identify_key(network, connection)
    if not (scopes := scopes_of(spec, asked)):
        raise Misconfigured(NO_SUCH_SCOPE)
    return [(name_words(scope), shared | {"scope": scope}) for scope in scopes]


async def first_group(network: Network, connection: Table, scopes: Table) -> tuple[Table, bool]:
    """Returns the settings of a group with these globs, and whether a worker can find its members by itself."""
    spec, shared = await identify_key(network, connection)
    group, exact = QilbeeGroup.from_options(table := shared | {"scopes": scopes}), spec.scope_policy is None
    if exact and not any(group.matches(msgspec.structs.asdict(scope)) for scope in spec.grants):
        raise Misconfigured(NO_SUCH_SCOPE)
    return table, exact


def name_words(scope: Table) -> str:
    private = scope["visibility"] == "private" and "private"
    return " ".join(filter(None, [scope["project_id"], scope["agent_id"], scope["mission_id"], private]))


def lacking(credential: wire.Credential, needed: tuple[str, ...]) -> str:
    """Names the needed capabilities that the key lacks, or returns an empty string."""
    return " and ".join(name for name in needed if name not in credential.spec.capabilities)


def scopes_of(spec: wire.Spec, asked: Asked) -> list[Table]:
    """Returns the key's scopes that match the options of `init`."""
    scopes = spec.grants if spec.scope_policy is None else allowed_by(spec.scope_policy, asked)
    found = map(msgspec.structs.asdict, dict.fromkeys(scopes))
    return [scope for scope in found if all(value in (None, scope[field]) for field, value in asked.items())]


def allows(spec: wire.Spec, scope: wire.Scope) -> bool:
    """Says whether the key's grants or its policy allow this scope."""
    if spec.scope_policy is None:
        return scope in spec.grants
    policy = policy_of(spec.scope_policy)
    mission = policy.allow_unassigned_mission if scope.mission_id is None else policy.missions.allows(scope.mission_id)
    named = policy.projects.allows(scope.project_id) and policy.agents.allows(scope.agent_id)
    return named and mission and scope.visibility in policy.visibilities


def policy_of(written: object) -> Policy:
    try:
        return msgspec.convert(written, Policy)
    except msgspec.ValidationError:
        raise Misconfigured("The key has a kind of scope policy that is new to us. Write the config by hand.") from None


def allowed_by(written: object, asked: Asked) -> list[wire.Scope]:
    """Returns the scopes that a policy allows. Where it allows any id, the options of `init` must name one."""
    policy = policy_of(written)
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


PAGE_WORKSPACES = 100


class Workspace(msgspec.Struct):
    scope: wire.Scope
    private_subject_id: str | None


class WorkspacePage(msgspec.Struct):
    workspaces: list[Workspace]
    next_after_workspace_id: str | None


class Workspaces(msgspec.Struct):
    page: WorkspacePage


class ListedScope(NamedTuple):
    scope: ScopeFields
    owner: str | None  # the subject that it is private to


class ScopeDirectory:
    """Lists the scopes that a group's members come from. Each method raises `Blocked` for the wrong key."""

    def __init__(self, settings: QilbeeSettings, network: Network, key: Key | None) -> None:
        self._settings, key = settings, key or Key(settings.api_key_file, settings.api_key_env)
        self._api = Api(network, settings.endpoint(), key, seconds=settings.timeout_seconds)

    async def granted(self) -> list[ScopeFields] | None:
        """Returns the scopes that the key itself names, or None if it has a policy in their place."""
        credential = await checked_credential(self._api, self._settings)
        return None if credential.spec.scope_policy else [msgspec.structs.asdict(it) for it in credential.spec.grants]

    async def forbidden(self, scopes: Sequence[ScopeFields]) -> list[ScopeFields]:
        """Returns those of these scopes that the key's grants or policy do not allow."""
        credential = await checked_credential(self._api, self._settings)
        return [scope for scope in scopes if not allows(credential.spec, msgspec.convert(scope, wire.Scope))]

    async def listed(self) -> list[ListedScope] | None:
        """Returns every scope that holds records, or None if the key is another tenant's.

        It needs an administrator's key.
        """
        credential = await credential_of(self._api)
        if lacks := lacking(credential, ("credential_admin",)):
            raise Blocked(Reason.UNAUTHORIZED, f"The key is no administrator's: it lacks {lacks}.")
        if credential.tenant_id != self._settings.tenant_id:
            return None
        found: list[ListedScope] = []
        after = ""
        while True:
            query = f"?contract_version=1&limit={PAGE_WORKSPACES}" + (after and f"&after_workspace_id={after}")
            page = (await self._api.call("workspaces", None, Workspaces, query))[0].page
            found += [ListedScope(msgspec.structs.asdict(it.scope), it.private_subject_id) for it in page.workspaces]
            if (last := page.next_after_workspace_id) is None:
                return found
            wire.require(bool(re.fullmatch("[0-9a-f]{64}", last)) and last > after, "a list of workspaces goes back")
            after = last
