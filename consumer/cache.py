"""Reads the records that the Redis sink keeps, and refuses if that copy may be wrong or is too old."""

import functools
import time
from collections.abc import Callable, Iterable
from typing import Any, Self

import msgspec

from consumer import registry
from consumer.base.selection import only_stream, shared_scope
from consumer.errors import Misconfigured, Retryable, Stale
from consumer.model import Record
from consumer.reasons import NOT_LOADED, NOT_VERIFIED, is_recent

IDS_MAX = 5000  # Lua passes at most 8,000 arguments, and Redis serves no one else while a script runs.

# Each script answers with one value in MessagePack, which is quicker to parse than a list from Redis.
# The keys of this one are the status, the index, and then one for each record. In place of a record that Redis should
# have and lacks, it answers 1 if that was evicted and 2 if it was skipped. docs/delivery.md has the index.
GET = """
local found = redis.call('MGET', unpack(KEYS))
found[2] = redis.call('HEXISTS', KEYS[2], '')
for i = 3, #KEYS do
    local id = not found[i] and string.match(KEYS[i], '^[^#].*', #KEYS[1] + 2)
    local entry = id and redis.call('HGET', KEYS[2], id)
    if entry then
        local note, now = string.match(entry, ' (.+)'), redis.call('TIME')
        if note == 'skipped' then found[i] = 2
        elseif not note or tonumber(note) > now[1] * 1000 + now[2] / 1000 then found[i] = 1 end
    end
end
return cmsgpack.pack(found)"""
STREAMS_OF_SCOPE = """
local scopes, found = redis.call('HGETALL', KEYS[1]), {}
for i = 1, #scopes, 2 do
    if scopes[i + 1] == ARGV[1] then table.insert(found, scopes[i]) end
end
return cmsgpack.pack(found)"""
TIMEOUT_SECONDS = 5
ABSENCES = {1: "evicted", 2: "skipped"}


class StoredStatus(msgspec.Struct):
    """Holds the part of a stream's status key that a reader needs."""

    state: str = "Redis has no status or no index for it under this prefix"
    source: str = ""
    readable: bool = False
    reason: str | None = None
    verified_at_millis: int | None = None


decode_status = msgspec.json.Decoder(StoredStatus).decode


class Cache:
    """Reads from the Redis sink, given its URL and its prefix. Threads can share it.

    A read raises `Stale` unless the stream is readable, and Redis was known to equal the source within the last
    `verified_within` seconds. It also raises `Stale` if Redis cannot be reached, since the caller's next step is the
    same.
    """

    def __init__(self, url: str, prefix: str = "memory", verified_within: float | None = 60) -> None:
        self._prefix, self._verified_within = prefix, verified_within
        try:
            from consumer.delivery.sinks.redis import RedisSink

            self._redis = RedisSink(url.strip(), timeout_seconds=TIMEOUT_SECONDS)
        except ImportError:
            raise Misconfigured(
                "Cache needs the redis extra. In the project's folder, run: pip install '.[redis]'"
            ) from None
        except ValueError:  # The library's message may quote the password.
            raise Misconfigured(
                "The URL must be like redis://user:password@host:6379/0, or rediss:// for TLS. "
                "Percent-encode the password."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._redis.close()

    def get(self, stream: str, record_id: str) -> Record | None:
        """Returns the record, or None if it does not exist."""
        return self.get_many(stream, [record_id])[0]

    def get_many(self, stream: str, record_ids: Iterable[str]) -> list[Record | None]:
        """Returns each record in the order asked for, or None for one that does not exist. All are from one moment."""
        key, ids = f"{self._prefix}:{stream}", list(record_ids)
        if isinstance(record_ids, str) or len(ids) > IDS_MAX:
            raise Misconfigured(f"get_many takes a list of up to {IDS_MAX:,} ids. For one id, use get.")
        stored, indexed, *found = self._run(GET, 2 + len(ids), key, f"{key}#index", *[f"{key}:{it}" for it in ids])
        status = decode_status(stored if stored and indexed else "{}")
        if not status.readable:
            reason = status.reason or NOT_LOADED
            raise Stale(f"Redis's copy of {stream!r} may be wrong or incomplete: {status.state}, {reason}.", reason)
        if not is_recent(status.verified_at_millis, time.time() * 1000, self._verified_within):
            raise Stale(
                f"Redis's copy of {stream} was not verified in the last {self._verified_within:g} s.", NOT_VERIFIED
            )
        for code, reason in ABSENCES.items():
            if code in found:
                raise Stale(f"The record {ids[found.index(code)]} exists, but Redis lacks it: it was {reason}.", reason)
        return [record_of(status.source, json) if json else None for json in found]

    def stream_for(self, *, project_id: str, agent_id: str, mission_id: str | None = None) -> str:
        """Returns the name of the stream that has this shared scope.

        It raises `Stale` if there is none, since the agent may be new, or Redis may have lost its data.
        """
        scope = shared_scope(project_id, agent_id, mission_id)
        found = self._run(STREAMS_OF_SCOPE, 1, f"{self._prefix}:#streams", msgspec.json.encode(scope, order="sorted"))
        if not found:
            raise Stale(f"Redis has no stream with the scope {scope}.", NOT_LOADED)
        return only_stream(found, scope)

    def _run(self, script: str, *arguments: object) -> Any:
        try:
            return msgspec.msgpack.decode(self._redis.read(script, *arguments))
        except Retryable as error:
            raise Stale(error.message, "not_reachable") from None


def record_of(source: str, json: str) -> Record:
    """Parses a record. Its sequences take the form that `Mirror` gives them, so that the two records are equal."""
    record = parser_of(source)(json)
    record.tags, record.sources = list(record.tags), sorted(record.sources)
    return record


@functools.cache
def parser_of(source: str) -> Callable[[str], Record]:
    return registry.descriptor(source).parser()
