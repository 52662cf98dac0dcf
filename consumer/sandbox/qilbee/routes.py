"""The table of routes, and how a scoped request is parsed."""

from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import msgspec

from ..reply import Request
from . import checkpoints, feed, reads, wire, writes
from .errors import too_large, wrong_shape
from .keys import CHECKPOINT, READ, REVIEW, WRITE
from .state import Call

MAX_BODY_BYTES = 65_536
V1, V2 = "/api/v1/memory", "/api/v2/memory"
HEALTH, OPENAPI, IDENTITY = "/health", "/openapi.json", "/api/v1/identity"
PROFILES, BATCH, RECORD = f"{V1}/ranking-profiles", f"{V1}/records/batch", f"{V1}/records/{{id}}"
WORKSPACES = "/api/v1/company/memory/workspaces"
CONSUME = (READ, CHECKPOINT)


class Route(NamedTuple):
    handler: Callable[[Call, Any], bytes]
    shape: type[wire.Scoped | wire.Commanding]
    capabilities: tuple[str, ...]


SCOPED = {
    f"{V2}/changes": Route(feed.changes, wire.ChangesRequest, (READ,)),
    f"{V2}/changes/activate": Route(feed.activate, wire.Scoped, (READ, WRITE)),
    f"{V2}/changes/audit": Route(feed.audit, wire.ChangesRequest, (READ,)),
    f"{V2}/consumers/diagnose": Route(checkpoints.diagnose, wire.DiagnoseRequest, CONSUME),
    f"{V2}/checkpoints": Route(checkpoints.commit, wire.CommitRequest, CONSUME),
    f"{V2}/checkpoints/recover": Route(checkpoints.recover, wire.RecoverRequest, CONSUME),
    f"{V2}/checkpoints/read": Route(checkpoints.read, wire.CheckpointRequest, CONSUME),
    f"{V2}/checkpoints/recoveries/read": Route(checkpoints.read_recovery, wire.RecoveryRequest, CONSUME),
    f"{V1}/query": Route(reads.query, wire.QueryRequest, (READ,)),
    BATCH: Route(reads.batch, wire.BatchRequest, (READ,)),
    RECORD: Route(reads.one, wire.RecordRequest, (READ,)),
    f"{V1}/commands": Route(writes.command, wire.CommandRequest, (WRITE,)),
    f"{V1}/reviews": Route(writes.review, wire.ReviewRequest, (REVIEW,)),
    f"{V1}/reviews/state": Route(reads.review_state, wire.ReviewStateRequest, (REVIEW,)),
}
METHODS = dict.fromkeys(SCOPED, "POST") | dict.fromkeys(
    (HEALTH, OPENAPI, IDENTITY, PROFILES, RECORD, WORKSPACES), "GET"
)


def parse(route: Route, request: Request) -> wire.Scoped | wire.Commanding:
    try:
        return parse_url(request) if request.method == "GET" else parse_body(route, request)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise wrong_shape() from None


def parse_body(route: Route, request: Request) -> wire.Scoped | wire.Commanding:
    if len(request.body) > MAX_BODY_BYTES:
        raise too_large()
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise wrong_shape()
    parsed: wire.Scoped | wire.Commanding = msgspec.json.decode(request.body, type=route.shape)
    return parsed


def parse_url(request: Request) -> wire.RecordRequest:
    scope = parameters(request)
    version = msgspec.json.decode(scope.pop("contract_version", ""), type=int)
    return wire.RecordRequest(version, msgspec.convert(scope, wire.Scope), request.path.rpartition("/")[2])


def parse_workspaces(request: Request) -> wire.WorkspacesRequest:
    try:
        return msgspec.convert(parameters(request), wire.WorkspacesRequest, strict=False)
    except msgspec.ValidationError:
        raise wrong_shape() from None


def parameters(request: Request) -> dict[str, str]:
    pairs = parse_qsl(request.query, keep_blank_values=True)
    if len(dict(pairs)) != len(pairs):
        raise wrong_shape()
    return dict(pairs)


def capabilities_for(route: Route, parsed: object) -> tuple[str, ...]:
    derives = isinstance(parsed, wire.CommandRequest) and isinstance(parsed.operation, wire.Derive)
    return (*route.capabilities, READ) if derives else route.capabilities
