"""What a key may do, and the streams that `init` writes for it."""

from itertools import product

import msgspec

from consumer.base.secrets import Key
from consumer.config import BaseStream
from consumer.errors import Blocked, Misconfigured
from consumer.net.network import Network
from consumer.reasons import Reason
from consumer.sources.descriptor import Asked, Table
from consumer.sources.qilbeedb import wire
from consumer.sources.qilbeedb.api import Api
from consumer.sources.qilbeedb.settings import QilbeeGroup, QilbeeSettings, QilbeeStream

TO_FOLLOW = ("memory_read", "memory_checkpoint")
TO_ACTIVATE = ("memory_read", "memory_write")
NO_SUCH_SCOPE = (
    "The key has no such scope. Check --project, --agent, --mission and --visibility, or have it granted one."
)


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


async def introduced(network: Network, reach: Table) -> tuple[wire.Spec, Table]:
    """What the key may do, and `reach` with whose key it is."""
    remote = BaseStream.from_options({"api_key_env": QilbeeStream.model_fields["api_key_env"].default} | reach)
    key, endpoint = Key(remote.api_key_file, remote.api_key_env), remote.endpoint()
    credential = await credential_of(Api(network, endpoint, key))
    if lacks := lacking(credential, TO_FOLLOW):
        raise Blocked(Reason.UNAUTHORIZED, f"The key lacks {lacks}.")
    owner = {"tenant_id": credential.tenant_id, "subject_id": credential.spec.subject_id}
    return credential.spec, reach | {"url": remote.url} | owner


async def discover(network: Network, reach: Table, asked: Asked) -> list[tuple[str, Table]]:
    """One stream for each of the key's scopes."""
    spec, shared = await introduced(network, reach)
    if not (scopes := scopes_of(spec, asked)):
        raise Misconfigured(NO_SUCH_SCOPE)
    return [(words_for(scope), shared | {"scope": scope}) for scope in scopes]


async def first_group(network: Network, reach: Table, scopes: Table) -> tuple[Table, bool]:
    spec, shared = await introduced(network, reach)
    group, exact = QilbeeGroup.from_options(table := shared | {"scopes": scopes}), spec.scope_policy is None
    if exact and not any(group.matches(msgspec.structs.asdict(scope)) for scope in spec.grants):
        raise Misconfigured(NO_SUCH_SCOPE)
    return table, exact


def words_for(scope: Table) -> str:
    private = scope["visibility"] == "private" and "private"
    return " ".join(filter(None, [scope["project_id"], scope["agent_id"], scope["mission_id"], private]))


async def credential_of(api: Api) -> wire.Credential:
    return (await api.call("identity", None, wire.Identity))[0].credential


def require_identity(credential: wire.Credential, settings: QilbeeSettings) -> None:
    theirs, ours = (credential.tenant_id, credential.spec.subject_id), (settings.tenant_id, settings.subject_id)
    if theirs != ours:
        said = "The key belongs to tenant {!r}, subject {!r}; the config names tenant {!r}, subject {!r}."
        raise Blocked(Reason.IDENTITY_MISMATCH, said.format(*theirs, *ours))


def lacking(credential: wire.Credential, needed: tuple[str, ...]) -> str:
    return " and ".join(name for name in needed if name not in credential.spec.capabilities)


def scopes_of(spec: wire.Spec, asked: Asked) -> list[Table]:
    """The key's scopes that have the fields asked for. A policy's open choices must be among those."""
    scopes = spec.grants if spec.scope_policy is None else allowed_by(spec.scope_policy, asked)
    found = map(msgspec.structs.asdict, dict.fromkeys(scopes))
    return [scope for scope in found if all(value in (None, scope[field]) for field, value in asked.items())]


def allowed_by(written: object, asked: Asked) -> list[wire.Scope]:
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
