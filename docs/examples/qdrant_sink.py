"""Keeps a Qdrant collection in step. One more point for each stream, with no vector, holds its position."""

import uuid

from qdrant_client import models

from consumer import Put, SinkBatch


class QdrantSink:
    def __init__(self, client, collection, embed, size):
        """`embed` turns a list of texts into a list of vectors of that `size`."""
        self.client, self.name, self.embed = client, collection, embed
        if not client.collection_exists(collection):
            client.create_collection(collection, {"text": models.VectorParams(size=size, distance="Cosine")})

    def position(self, stream: str) -> int:
        found = self.client.retrieve(self.name, [point_id(stream)])
        return found[0].payload["position"] if found else 0

    def write(self, batch: SinkBatch) -> None:
        vectors = self.embed([put.data["payload"]["content"]["primary"] for put in batch.puts]) if batch.puts else []
        if self.position(batch.stream) != batch.previous:  # after the slow step, since Qdrant has no transactions
            raise RuntimeError("Qdrant holds another position")
        points = []
        for put, vector in zip(batch.puts, vectors, strict=True):
            payload = {"stream": batch.stream, "epoch": batch.epoch, "record_id": put.record_id, "json": put.json}
            payload["expires_at_millis"] = put.expires_at_millis
            points.append(
                models.PointStruct(id=point_id(batch.stream, put.record_id), vector={"text": vector}, payload=payload)
            )
        if batch.removals:
            self.client.delete(self.name, [point_id(batch.stream, gone.record_id) for gone in batch.removals])
        last = models.PointStruct(id=point_id(batch.stream), vector={}, payload={"position": batch.position})
        self.client.upsert(self.name, [*points, last])

    def sweep(self, stream: str, epoch: int) -> None:
        self.client.delete(self.name, of(stream, models.FieldCondition(key="epoch", range=models.Range(lt=epoch))))

    def contents(self, stream: str):
        points, offset = self.client.scroll(self.name, of(stream), limit=200)
        while points:
            yield from (Put(*map(it.payload.get, ("record_id", "json", "expires_at_millis"))) for it in points)
            points, offset = (
                self.client.scroll(self.name, of(stream), limit=200, offset=offset) if offset else ([], None)
            )


def point_id(stream, record_id=""):
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"{stream}:{record_id}"))


def of(stream, *more):
    return models.Filter(must=[models.FieldCondition(key="stream", match=models.MatchValue(value=stream)), *more])
