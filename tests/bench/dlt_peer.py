"""The fastest peer: a dlt pipeline that merges the feed into DuckDB. It needs the `bench` extra, and none of our code.

    python dlt_peer.py FOLDER URL KEY_FILE    catches up
    python dlt_peer.py FOLDER                 prints the SHA-256 of its records, as the sandbox's `stats` does

It hands dlt Arrow tables, which is dlt's fast path, and reads each changed record once while it pages on. It keeps no
search index and no checkpoint on the server, and checks no answer.
"""

import hashlib
import os
import sys
from pathlib import Path

FOLDER = Path(sys.argv[1]).resolve()
os.environ |= {  # before dlt is imported
    "RUNTIME__DLTHUB_TELEMETRY": "false",
    "DLT_PROJECT_DIR": str(FOLDER),
    "DLT_DATA_DIR": str(FOLDER / "state"),
    "DATA_WRITER__DISABLE_COMPRESSION": "true",
    "EXTRACT__WORKERS": "1",  # one read on the server at a time, as is our default
}

import dlt  # noqa: E402
import duckdb  # noqa: E402
import orjson  # noqa: E402
import pyarrow  # noqa: E402
from dlt.sources.helpers import requests  # noqa: E402

PAGE_SIZE, BATCH_SIZE = 256, 100
COLUMNS = pyarrow.schema(
    [pyarrow.field("id", "string", nullable=False), ("revision", "int64"), ("json", "string"), ("removed", "bool")]
)


class Server:
    def __init__(self, url, key_file):
        self.url, self.http = url, requests.Client(session_attrs={"trust_env": False})
        self.headers = {"Authorization": "Bearer " + Path(key_file).read_text().strip()}
        self.headers["Content-Type"] = "application/json"

    def ask(self, version, route, **members):
        scope = {"project_id": "shop", "mission_id": None, "agent_id": "clerk", "visibility": "shared"}
        body = orjson.dumps({"contract_version": version, "scope": scope} | members)
        answer = self.http.post(f"{self.url}/api/v{version}/memory/{route}", data=body, headers=self.headers)
        return orjson.loads(answer.content)

    def id_batches(self):
        """dlt stores its state with the load, so the cursor never passes the rows."""
        state = dlt.current.resource_state()
        query = {"limit": PAGE_SIZE, "after": state.get("after"), "through": None}
        known, waiting, complete = set(), [], False
        while not complete:
            page = self.ask(2, "changes", query=query)["page"]
            query |= {"after": page["next_cursor"], "through": page["high_watermark"]}
            new = {entry["change"]["record_id"] for entry in page["changes"]} - known
            known |= new
            waiting += new
            complete = page["complete"]
            while len(waiting) >= (1 if complete else BATCH_SIZE):
                yield waiting[:BATCH_SIZE]
                del waiting[:BATCH_SIZE]
        state["after"] = query["after"]

    def table(self, ids):
        entries = self.ask(1, "records/batch", record_ids=ids)["batch"]["entries"]
        records = [entry["record"] for entry in entries]
        columns = [
            [entry["record_id"] for entry in entries],
            [record["revision"] if record else None for record in records],
            [orjson.dumps(record) if record else None for record in records],
            [not record for record in records],
        ]
        return pyarrow.table(columns, schema=COLUMNS)


def connect():
    """DuckDB would otherwise download extensions."""
    offline = dict.fromkeys(["autoinstall_known_extensions", "autoload_known_extensions"], False)
    return duckdb.connect(FOLDER / "peer.duckdb", config=offline)


def catch_up(server):
    changes = dlt.resource(lambda: (yield from server.id_batches()), name="changes", selected=False)
    records = dlt.transformer(
        lambda ids: server.table(ids),
        name="records",
        data_from=changes,
        parallelized=True,
        write_disposition="merge",
        primary_key="id",
        columns=[{"name": "removed", "data_type": "bool", "hard_delete": True}],
    )
    with connect() as db:
        pipeline = dlt.pipeline("peer", destination=dlt.destinations.duckdb(db), dataset_name="feed")
        pipeline.run(records, loader_file_format="parquet")


def digest():
    with connect() as db:
        rows = db.sql("SELECT json FROM feed.records ORDER BY id").fetchall()
    return hashlib.sha256("".join(text + "\n" for (text,) in rows).encode()).hexdigest()


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    if sys.argv[2:]:
        catch_up(Server(*sys.argv[2:]))
    else:
        print(digest())
