"""The administrator's directory of a tenant's partitions."""

from hashlib import sha256
from typing import Any

import msgspec

from . import wire
from .errors import require
from .state import Address, State


def listing(state: State, tenant: str, asked: wire.WorkspacesRequest) -> dict[str, Any]:
    after = asked.after_workspace_id
    require(1 <= asked.limit <= 100 and (after is None or wire.DIGEST.fullmatch(after)))
    named = {
        workspace_id(address): address
        for address, store in state.stores.items()
        if address.tenant == tenant and store.records  # a read or an activation makes no workspace
    }
    ids = sorted(name for name in named if name > (after or ""))
    workspaces = [
        {
            "workspace_id": name,
            "company_id": tenant,
            "scope": named[name].scope,
            "private_subject_id": named[name].owner,
        }
        for name in ids[: asked.limit]
    ]
    next_after = ids[asked.limit - 1] if len(ids) > asked.limit else None
    page = {"workspaces": workspaces, "next_after_workspace_id": next_after}
    return {"contract_version": 1, "company_id": tenant, "page": page}


def workspace_id(address: Address) -> str:
    return sha256(b"qdb:scope:v1:" + msgspec.json.encode(tuple(address))).hexdigest()
