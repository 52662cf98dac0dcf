"""Keeps a Qdrant collection in step, and searches it only while it can be trusted.

Each record is a point. Each stream has two more points with no vector, which hold its position and its status.
"""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from qdrant_client import QdrantClient, models

from consumer import Put, SinkBatch, SinkStatus, Stale

Embed = Callable[[list[str]], Sequence[list[float]]]
POSITION, STATUS = "", "#status"

# In strict mode, which is the default on Qdrant Cloud, a filter may use only fields that have an index.
INDEXES = {
    "stream": models.PayloadSchemaType.KEYWORD,
    "epoch": models.PayloadSchemaType.INTEGER,
    "expires_at_millis": models.PayloadSchemaType.INTEGER,
}


class QdrantSink:
    def __init__(self, client: QdrantClient, collection: str, embed: Embed, size: int) -> None:
        """`embed` turns a list of texts into a list of vectors of that `size`."""
        self.client, self.name, self.embed = client, collection, embed
        if not client.collection_exists(collection):
            client.create_collection(
                collection, {"text": models.VectorParams(size=size, distance=models.Distance.COSINE)}
            )
        for field in INDEXES.keys() - client.get_collection(collection).payload_schema.keys():
            client.create_payload_index(collection, field, INDEXES[field])

    def search(self, stream: str, text: str, limit: int = 10, verified_within: float = 60) -> list[Put]:
        """Returns the records that are nearest to the text. Raises `Stale` if the answer could be wrong."""
        [vector] = self.embed([text])
        self.require_readable(stream, verified_within)
        wanted = of(stream)
        wanted.must_not = [models.FieldCondition(key="expires_at_millis", range=models.Range(lte=time.time() * 1000))]
        hits = self.client.query_points(self.name, vector, using="text", query_filter=wanted, limit=limit).points
        self.require_readable(stream, verified_within)  # The collection may have been lost during the query.
        return [put_of(hit.payload) for hit in hits]

    def require_readable(self, stream: str, verified_within: float) -> None:
        status = self.payload(stream, STATUS)
        if not status.get("readable"):
            raise Stale(f"Qdrant's copy of {stream} may be wrong.", status.get("reason") or "not_loaded")
        if not abs(time.time() - (status["verified_at_millis"] or 0) / 1000) <= verified_within:
            raise Stale(f"Qdrant's copy of {stream} has not been verified lately.", "not_verified")

    def position(self, stream: str) -> int:
        return int(self.payload(stream, POSITION).get("position", 0))

    def write(self, batch: SinkBatch) -> None:
        vectors = self.vectors(batch)
        if self.position(batch.stream) != batch.previous:  # Qdrant has no transactions, so check after the slow step.
            raise RuntimeError("Qdrant holds another position")
        points = [
            models.PointStruct(
                id=point_id(batch.stream, put.record_id),
                vector={"text": vectors[text_of(put)]},
                payload={
                    "stream": batch.stream,
                    "epoch": batch.epoch,
                    "record_id": put.record_id,
                    "json": put.json,
                    "expires_at_millis": put.expires_at_millis,
                },
            )
            for put in batch.puts
        ]
        if batch.removals:
            self.client.delete(self.name, [point_id(batch.stream, gone.record_id) for gone in batch.removals])
        self.client.upsert(self.name, [*points, note(batch.stream, POSITION, position=batch.position)])

    def vectors(self, batch: SinkBatch) -> dict[str, Any]:
        """Returns a vector for each text in the batch. A record whose text has not changed keeps the one it has."""
        if not batch.puts:
            return {}
        ids = [point_id(batch.stream, put.record_id) for put in batch.puts]
        stored = self.client.retrieve(self.name, ids, with_vectors=True)
        known: dict[str, Any] = {
            text_of(put_of(point.payload)): point.vector["text"] for point in stored if isinstance(point.vector, dict)
        }
        if new := sorted({text_of(put) for put in batch.puts} - known.keys()):
            known.update(zip(new, self.embed(new), strict=True))
        return known

    def sweep(self, stream: str, epoch: int) -> None:
        self.client.delete(self.name, of(stream, models.FieldCondition(key="epoch", range=models.Range(lt=epoch))))

    def report(self, status: SinkStatus) -> None:
        if self.position(status.stream) == status.position:
            shown = {name: getattr(status, name) for name in ("readable", "reason", "verified_at_millis")}
            self.client.upsert(self.name, [note(status.stream, STATUS, **shown)])

    def contents(self, stream: str) -> Iterator[Put]:
        offset = None
        while True:
            points, offset = self.client.scroll(self.name, of(stream), limit=100, offset=offset)
            yield from (put_of(point.payload) for point in points)
            if offset is None:
                return

    def close(self) -> None:
        self.client.close()

    def payload(self, stream: str, name: str) -> dict[str, Any]:
        found = self.client.retrieve(self.name, [point_id(stream, name)])
        return found[0].payload or {} if found else {}


def point_id(stream: str, name: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"{stream}:{name}"))


def note(stream: str, name: str, **payload: object) -> models.PointStruct:
    """Makes a point with no vector and no `stream` field, so that no search or sweep finds it."""
    return models.PointStruct(id=point_id(stream, name), vector={}, payload=payload)


def of(stream: str, *more: models.FieldCondition) -> models.Filter:
    return models.Filter(must=[models.FieldCondition(key="stream", match=models.MatchValue(value=stream)), *more])


def put_of(payload: Any) -> Put:
    return Put(payload["record_id"], payload["json"], payload["expires_at_millis"])


def text_of(put: Put) -> str:
    return str(put.data["payload"]["content"]["primary"])
