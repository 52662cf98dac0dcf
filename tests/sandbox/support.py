"""Callers that reach a stand-in with no socket."""

import json
from functools import cache
from itertools import count
from pathlib import Path

from jsonschema import Draft202012Validator

from consumer.sandbox import Qilbee

SCOPE = {"project_id": "shop", "mission_id": None, "agent_id": "clerk", "visibility": "shared"}
UNKNOWN_ID = "77777777-7777-4777-8777-777777777777"
PAYLOAD = {"episode_type": "Observation", "content": {"primary": "tea"}, "event_time_millis": 5}
V1, V2 = "/api/v1/memory", "/api/v2/memory"
BATCH = f"{V1}/records/batch"
WORKSPACES = "/api/v1/company/memory/workspaces"
SHAPES = {
    "/health": "HealthResponse",
    "/openapi.json": "OpenApiResponse",
    "/api/v1/identity": "IdentityResponse",
    f"{V2}/changes": "ChangesResponse",
    f"{V2}/changes/activate": "ActivateResponse",
    f"{V2}/changes/audit": "AuditResponse",
    f"{V2}/consumers/diagnose": "DiagnoseResponse",
    f"{V2}/checkpoints": "CheckpointCommitResponse",
    f"{V2}/checkpoints/read": "CheckpointReadResponse",
    f"{V2}/checkpoints/recover": "RecoverResponse",
    f"{V2}/checkpoints/recoveries/read": "RecoveryReadResponse",
    f"{V1}/query": "QueryResponse",
    BATCH: "BatchResponse",
    f"{V1}/records/{{id}}": "RecordResponse",
    f"{V1}/commands": "CommandResponse",
    f"{V1}/reviews": "ReviewResponse",
    f"{V1}/reviews/state": "ReviewStateResponse",
    WORKSPACES: "WorkspacesResponse",
}


@cache
def validator(shape):
    files = (Path(__file__).parents[1] / f"{name}.schema.json" for name in ("qilbeedb", "extra"))
    definitions = next(found for file in files if shape in (found := json.loads(file.read_text())["$defs"]))
    return Draft202012Validator({"$defs": definitions, "$ref": f"#/$defs/{shape}"})


class Clock:
    def __init__(self, now=1_790_000_000.0):
        self.now = now

    def __call__(self):
        return self.now


def headers_for(key):
    return {"authorization": f"Bearer {key}", "content-type": "application/json"}


def batch_body(ids):
    return json.dumps({"contract_version": 1, "scope": SCOPE, "record_ids": ids}).encode()


def error(reply):
    return reply.status, reply.json()["error"]["code"]


class Caller:
    """Checks every answer of a new Qilbee against the JSON Schema."""

    def __init__(self, seed=0):
        self.clock = Clock()
        self.server = Qilbee(self.clock, seed)
        self.partition = self.server.partition()
        self.key = self.server.writer_key
        self._numbers = count()

    def send(self, method, target, body=b"", **headers):
        reply = self.server.handle(method, target, headers_for(self.key) | headers, body)
        route = self.server.route_of(target.partition("?")[0])
        refused = "ExtraErrorResponse" if route.endswith("/state") else "ErrorResponse"
        validator(SHAPES[route] if reply.status == 200 else refused).validate(reply.json())
        return reply

    def post(self, path, **members):
        version = {} if "command" in members else {"contract_version": int(path[6])}
        return self.send("POST", path, json.dumps(version | {"scope": SCOPE} | members).encode())

    def changes(self, limit=256, route="changes", **cursors):
        return self.post(f"{V2}/{route}", query={"limit": limit, **cursors})

    def diagnose(self, witness=None):
        return self.post(f"{V2}/consumers/diagnose", consumer_id="c", witness=witness).json()["diagnostics"]

    def commit(self, cursor, over=None, route="checkpoints", **members):
        command = {
            "contract_version": 2,
            "idempotency_key": f"key-{next(self._numbers)}",
            "consumer_id": "c",
            "cursor": cursor,
            "expected_revision": over["revision"] if over else 0,
            "expected_checkpoint_digest": over["checkpoint_digest"] if over else None,
        }
        return self.post(f"{V2}/{route}", command=command | members)

    def recover(self, cursor, over):
        return self.commit(cursor, over, "checkpoints/recover", evidence_ref="ticket:1")

    def query(self, limit=1000, **members):
        return self.post(f"{V1}/query", filter={"limit": limit, **members})

    def batch(self, ids):
        return self.send("POST", BATCH, batch_body(ids))

    def record(self, record_id, extra=""):
        query = "contract_version=1&project_id=shop&agent_id=clerk&visibility=shared"
        return self.send("GET", f"{V1}/records/{record_id}?{query}{extra}")

    def command(self, type, key=None, **members):
        key = key or f"key-{next(self._numbers)}"
        return self.post(f"{V1}/commands", idempotency_key=key, operation={"type": type, **members})

    def derive(self, *sources):
        cited = [{"record_id": record_id, "revision": revision} for record_id, revision in sources]
        derivation = {"sources": cited, "method": "m", "method_revision": "1", "evidence_ref": "e"}
        return self.command("derive", record=PAYLOAD, derivation=derivation)
