"""Redis and Valkey. Each write is one script, so records and position change together.

PREFIX:STREAM:ID holds a record, and PREFIX:STREAM the status. The hash PREFIX:STREAM#index holds the epoch of each id,
and the position under the empty name: if it is evicted, the position goes with it.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from consumer.base.text import timestamp
from consumer.delivery.sinks import Put, SinkBatch, SinkStatus
from consumer.delivery.sinks.redis_connection import RedisConnection
from consumer.errors import Retryable
from consumer.net.tls import TlsFiles

STATUS_SECONDS = 25
LASTING_STATES = ("halted", "blocked", "stopped")  # these stay true with no worker
KEYS_AT_ONCE = 1000
VALUES_AT_ONCE = 50
UUID = "-".join("[0-9a-f]" * length for length in (8, 4, 4, 4, 12))

# In each script KEYS is the index and the status, and ARGV one value in MessagePack.
HEAD = "local index, status, given = KEYS[1], KEYS[2], cmsgpack.unpack(ARGV[1])\n"
FENCE = "if (redis.call('HGET', index, '') or '0') ~= given.held then return 0 end\n"
# A full Redis refuses a script only at its first write. So the puts come first here, and a DEL in REPORT.
WRITE = """
for _, put in ipairs(given.puts) do
    redis.call('HSET', index, put[1], given.epoch)
    if put[3] then redis.call('SET', status .. ':' .. put[1], put[2], 'PXAT', put[3])
    else redis.call('SET', status .. ':' .. put[1], put[2]) end
end
for _, id in ipairs(given.removals) do
    redis.call('DEL', status .. ':' .. id)
    redis.call('HDEL', index, id)
end
redis.call('HSET', index, '', given.position)
return 1"""
REPORT = """
redis.call('DEL', status)
if given.dropped then
    if redis.call('HLEN', index) == 1 then redis.call('DEL', index) end
else
    redis.call('SET', status, given.json)
    if given.seconds then redis.call('EXPIRE', status, given.seconds) end
end"""
SWEEP = """
for _, id in ipairs(given.ids) do
    if id ~= '' and tonumber(redis.call('HGET', index, id) or 0) < given.epoch then
        redis.call('DEL', status .. ':' .. id)
        redis.call('HDEL', index, id)
    end
end"""
READ = """
local found = {}
for _, id in ipairs(given.ids) do
    local json = redis.call('GET', status .. ':' .. id)
    if json then table.insert(found, {id, json, redis.call('PEXPIRETIME', status .. ':' .. id)}) end
end
return found"""


class RedisSink:
    def __init__(
        self, url: str, prefix: str = "memory", *, timeout_seconds: float = 30, tls: TlsFiles | None = None
    ) -> None:
        self._prefix = prefix
        self._redis = RedisConnection(url, timeout_seconds * 0.9, tls or TlsFiles())  # fails before the worker's limit

    def position(self, stream: str) -> int:
        return int(self._redis.call("HGET", self._keys(stream)[0], "") or 0)

    def write(self, batch: SinkBatch) -> None:
        puts = [(it.record_id, it.json, it.expires_at_millis) for it in batch.puts]
        numbers = {"held": str(batch.previous), "position": str(batch.position), "epoch": str(batch.epoch)}
        removals = [it.record_id for it in batch.removals]
        if not self._run(FENCE + WRITE, batch.stream, puts=puts, removals=removals, **numbers):
            raise Retryable(f"Redis at {self._redis.place} holds another position than the one this write follows.")

    def sweep(self, stream: str, epoch: int) -> None:
        """Keys that are named like records go too, since the index may have been lost."""
        index, _ = self._keys(stream)
        for pairs in self._pages(["HSCAN", index]):
            self._run(SWEEP, stream, ids=[it.decode(errors="replace") for it in pairs[::2]], epoch=epoch)
        for ids in self._ids(stream, UUID):
            self._run(SWEEP, stream, ids=ids, epoch=epoch)

    def report(self, status: SinkStatus) -> None:
        verified = status.verified_at_millis
        shown = {"state": status.state, "reason": status.reason, "verified_at": verified and timestamp(verified)}
        self._run(
            FENCE + REPORT,
            status.stream,
            held=str(status.position),
            json=msgspec.json.encode(shown | {"verified_at_millis": verified}).decode(),
            seconds=status.state not in LASTING_STATES and STATUS_SECONDS,
            dropped=status.state == "dropped",
        )

    def contents(self, stream: str) -> Iterator[Put]:
        """A key with a further colon that we did not write may be another sink's, under a longer prefix."""
        index, _ = self._keys(stream)
        for listed in self._ids(stream, "*"):
            ids = [it for it in listed if ":" not in it or self._redis.call("HEXISTS", index, it)]
            for start in range(0, len(ids), VALUES_AT_ONCE):
                for key, json, expiry in self._run(READ, stream, ids=ids[start : start + VALUES_AT_ONCE]):
                    yield Put(key.decode(), json.decode(errors="replace"), max(expiry, 0) or None)

    def check(self) -> None:
        """Writes nothing. A script with a shebang is refused wherever a write would be, and before Redis 7."""
        self._redis.call("EVAL", "#!lua\nreturn 1", 0)

    def close(self) -> None:
        self._redis.close()

    def _keys(self, stream: str) -> tuple[str, str]:
        return f"{self._prefix}:{stream}#index", f"{self._prefix}:{stream}"

    def _run(self, script: str, stream: str, **given: object) -> Any:
        return self._redis.call("EVAL", HEAD + script, 2, *self._keys(stream), msgspec.msgpack.encode(given))

    def _ids(self, stream: str, pattern: str) -> Iterator[list[str]]:
        start = f"{self._prefix}:{stream}:"
        match = re.sub(r"[][*?\\]", r"\\\g<0>", start) + pattern
        for keys in self._pages(["SCAN"], "MATCH", match, "TYPE", "string"):
            yield [key.decode(errors="replace").removeprefix(start) for key in keys]

    def _pages(self, scan: list[str], *options: str) -> Iterator[list[bytes]]:
        cursor = None
        while cursor != b"0":
            cursor, page = self._redis.call(*scan, cursor or 0, "COUNT", KEYS_AT_ONCE, *options)
            if page:
                yield page
