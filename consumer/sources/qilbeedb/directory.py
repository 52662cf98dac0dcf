"""The scopes that a key can name: its own exact grants or, for an administrator, the tenant's workspaces."""

import re

import msgspec

from consumer.base.secrets import Key
from consumer.config.members import ScopeFields
from consumer.errors import Blocked
from consumer.net.network import Network
from consumer.reasons import Reason
from consumer.sources.descriptor import Directory, Listed
from consumer.sources.qilbeedb import checks, wire
from consumer.sources.qilbeedb.api import Api
from consumer.sources.qilbeedb.settings import QilbeeSettings
from consumer.sources.qilbeedb.setup import credential_of, lacking, require_identity

PAGE_WORKSPACES = 100


class Workspace(msgspec.Struct):
    scope: wire.Scope
    private_subject_id: str | None


class Page(msgspec.Struct):
    workspaces: list[Workspace]
    next_after_workspace_id: str | None


class Workspaces(msgspec.Struct):
    page: Page


class Scopes(Directory):
    def __init__(self, settings: QilbeeSettings, network: Network, key: Key | None) -> None:
        self._settings, self._key = settings, key or Key(settings.api_key_file, settings.api_key_env)
        self._api = Api(network, settings.endpoint(), self._key, seconds=settings.timeout_seconds)

    async def granted(self) -> list[ScopeFields] | None:
        credential = await credential_of(self._api)
        require_identity(credential, self._settings)
        return None if credential.spec.scope_policy else [msgspec.structs.asdict(it) for it in credential.spec.grants]

    async def listed(self) -> list[Listed] | None:
        credential = await credential_of(self._api)
        if lacks := lacking(credential, ("credential_admin",)):
            raise Blocked(Reason.UNAUTHORIZED, f"The key is no administrator's: it lacks {lacks}.")
        if credential.tenant_id != self._settings.tenant_id:
            return None
        found: list[Listed] = []
        after = ""
        while True:
            query = f"?contract_version=1&limit={PAGE_WORKSPACES}" + (after and f"&after_workspace_id={after}")
            page = (await self._api.call("workspaces", None, Workspaces, query))[0].page
            found += [Listed(msgspec.structs.asdict(it.scope), it.private_subject_id) for it in page.workspaces]
            if (last := page.next_after_workspace_id) is None:
                return found
            checks.require(bool(re.fullmatch("[0-9a-f]{64}", last)) and last > after, "a list of workspaces goes back")
            after = last
