"""Redis and Valkey. Each write is one script, so records and position change together.

PREFIX:STREAM:ID holds a record, and PREFIX:STREAM the status. The hash PREFIX:STREAM#index holds the epoch of each id,
and the position under the empty name: if it is evicted, the position goes with it.
"""

import contextlib
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from consumer.base.text import timestamp
from consumer.delivery.sinks import Put, SinkBatch, SinkStatus
from consumer.errors import Retryable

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

CAUSES: dict[type[Exception], str] = {
    redis.AuthenticationError: "refuses the user or the password. Correct the sink's url",
    redis.exceptions.NoPermissionError: "denies this user a command or a key. Correct its ACL",
    redis.OutOfMemoryError: "is full. Raise its maxmemory, or free some memory",
    redis.ReadOnlyError: "is a read-only replica. Point the sink's url at the primary",
    redis.BusyLoadingError: "is still loading its data",
    redis.TimeoutError: "did not answer in time",
}


class RedisSink:
    def __init__(
        self, url: str, prefix: str = "memory", *, timeout_seconds: float = 30, files: tuple[Path | None, ...] = ()
    ) -> None:
        """`files` are the CA, the client's certificate and its key."""
        self._prefix, self._place = prefix, urlsplit(url).netloc.rpartition("@")[2]
        tls = zip(("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"), files, strict=False)
        self._client: Any = redis.Redis.from_url(
            url,
            protocol=2,
            socket_timeout=timeout_seconds * 0.9,  # so that its own error comes before the worker's
            retry=Retry(NoBackoff(), 0),
            **{name: str(path) for name, path in tls if path},
        )

    def position(self, stream: str) -> int:
        with self._explained():
            held = self._client.hget(self._keys(stream)[0], "")
        return int(held or 0)

    def write(self, batch: SinkBatch) -> None:
        puts = [(it.record_id, it.json, it.expires_at_millis) for it in batch.puts]
        numbers = {"held": str(batch.previous), "position": str(batch.position), "epoch": str(batch.epoch)}
        removals = [it.record_id for it in batch.removals]
        if not self._run(FENCE + WRITE, batch.stream, puts=puts, removals=removals, **numbers):
            raise Retryable(f"Redis at {self._place} holds another position than the one that this write follows.")

    def sweep(self, stream: str, epoch: int) -> None:
        """Keys that are named like records go too, since the index may have been lost."""
        index, _ = self._keys(stream)
        for ids in self._pages(partial(self._client.hscan, index)):
            self._run(SWEEP, stream, ids=[it.decode(errors="replace") for it in ids], epoch=epoch)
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
            with self._explained():
                ids = [it for it in listed if ":" not in it or self._client.hexists(index, it)]
            for start in range(0, len(ids), VALUES_AT_ONCE):
                for key, json, expiry in self._run(READ, stream, ids=ids[start : start + VALUES_AT_ONCE]):
                    yield Put(key.decode(), json.decode(errors="replace"), max(expiry, 0) or None)

    def check(self) -> None:
        """Writes nothing. A script with a shebang is refused wherever a write would be, and before Redis 7."""
        with self._explained():
            self._client.eval("#!lua\nreturn 1", 0)

    def close(self) -> None:
        self._client.close()

    def _keys(self, stream: str) -> tuple[str, str]:
        return f"{self._prefix}:{stream}#index", f"{self._prefix}:{stream}"

    def _run(self, script: str, stream: str, **given: object) -> Any:
        with self._explained():
            return self._client.eval(HEAD + script, 2, *self._keys(stream), msgspec.msgpack.encode(given))

    def _ids(self, stream: str, pattern: str) -> Iterator[list[str]]:
        start = f"{self._prefix}:{stream}:"
        match = re.sub(r"[][*?\\]", r"\\\g<0>", start) + pattern
        for keys in self._pages(partial(self._client.scan, match=match, _type="string")):
            yield [key.decode(errors="replace").removeprefix(start) for key in keys]

    def _pages(self, scan: Any) -> Iterator[Any]:
        cursor = None
        while cursor != 0:
            with self._explained():
                cursor, page = scan(cursor or 0, count=KEYS_AT_ONCE)
            if page:
                yield page

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """What a server says may echo a password or a record, so only its code is quoted."""
        try:
            yield
        except redis.RedisError as error:
            cause = next((said for kind, said in CAUSES.items() if isinstance(error, kind)), None)
            if cause is None and isinstance(error, redis.ConnectionError):
                cause = f"cannot be reached: {getattr(error.__context__, 'strerror', None) or 'the connection closed'}"
            if str(error) == "DB index is out of range":
                cause = "has no database of that number. Correct the end of the sink's url"
            code = re.match("[A-Z]{4,12} |", str(error))
            other = f"answered with an error ({(code and code[0].strip()) or type(error).__name__})"
            advice = "See its log. It must be Redis 7 or later, or Valkey, and not a cluster"
            raise Retryable(f"Redis at {self._place} {cause or f'{other}. {advice}'}.") from None
