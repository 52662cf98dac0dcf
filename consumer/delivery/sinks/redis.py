"""The sink for Redis and Valkey. Each write is one Lua script, so the records and the position change together.

docs/delivery.md describes the keys for readers:

    PREFIX:STREAM:ID      a record's JSON
    PREFIX:STREAM         the status
    PREFIX:STREAM#index   a hash with an entry for each record, by which an evicted record is told from a deleted one
    PREFIX:#streams       a hash with the scope of each stream

The position is a field of the index, so if Redis evicts the index, the position is lost too and the sink is refilled.
"""

import contextlib
import re
import secrets
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from consumer.delivery.sinks import Eviction, Put, SinkBatch, SinkStatus
from consumer.errors import Retryable
from consumer.text import timestamp

STATUS_SECONDS = 25
LASTING_STATES = ("halted", "blocked", "stopped")  # These stay true when no worker is running, so they never expire.
KEYS_AT_ONCE = 1000
VALUES_AT_ONCE = 50
UUID = "-".join("[0-9a-f]" * length for length in (8, 4, 4, 4, 12))

# The fields of the index that are not records. CHECKED holds `Server.evictions` as of the last clean search.
POSITION, OWNER, CHECKED = "", "#owner", "#checked"

# Every script declares its keys: the index, the status, the record key of each of `given.ids`, and the scopes.
HEAD = "local index, status, scopes, given = KEYS[1], KEYS[2], KEYS[#KEYS], cmsgpack.unpack(ARGV[1])\n"
FENCE = """
local held = redis.call('HMGET', index, '', '#owner')
if (held[1] or '0') ~= given.held or (held[2] or given.owner) ~= given.owner then return 0 end"""
# A full Redis refuses a script only at its first write. Puts come first here, so that a full Redis refuses them.
WRITE = """
for i, id in ipairs(given.ids) do
    local key, json, note = KEYS[i + 2], given.texts[i], given.notes[i]
    if not json then redis.call('DEL', key)
    elseif note then redis.call('SET', key, json, 'PXAT', note)
    else redis.call('SET', key, json) end
    if note then redis.call('HSET', index, id, given.epoch .. ' ' .. note)
    elseif json then redis.call('HSET', index, id, given.epoch)
    else redis.call('HDEL', index, id) end
end
redis.call('HSET', index, '', given.position, '#owner', given.owner)
if given.checked then redis.call('HSET', index, '#checked', given.checked) end
return 1"""
# The next two scripts begin with a delete, so that they work on a full Redis too.
REPORT = """
redis.call('DEL', status)
if given.dropped then
    redis.call('HDEL', scopes, given.stream)
    redis.call('HDEL', index, '#owner', '#checked')
    if redis.call('HLEN', index) == 1 then redis.call('DEL', index) end
else
    redis.call('SET', status, given.json)
    redis.call('HSET', scopes, given.stream, given.scope)
    if given.seconds then redis.call('EXPIRE', status, given.seconds) end
end"""
SET_FIELD = """
redis.call('HDEL', index, given.field)
redis.call('HSET', index, given.field, given.value)"""
SWEEP = """
for i, id in ipairs(given.ids) do
    if tonumber(string.match(redis.call('HGET', index, id) or '0', '^%d+')) < given.epoch then
        redis.call('DEL', KEYS[i + 2])
        redis.call('HDEL', index, id)
    end
end"""
FIND_MISSING = """
local time = redis.call('TIME')
for i, id in ipairs(given.ids) do
    local entry = redis.call('EXISTS', KEYS[i + 2]) == 0 and redis.call('HGET', index, id)
    if entry then
        local note = string.match(entry, ' (.+)')
        if not note or (note ~= 'skipped' and tonumber(note) > time[1] * 1000 + time[2] / 1000) then return id end
    end
end"""
READ = """
local found = {}
for i, id in ipairs(given.ids) do
    local json = redis.call('GET', KEYS[i + 2])
    if json then table.insert(found, {id, json, redis.call('PEXPIRETIME', KEYS[i + 2])}) end
end
return found"""

# What each error means. The pattern is searched for in the error's class and text, and the first match counts.
CAUSES = {
    "^Authentication": "refuses the user or the password. Correct the sink's url",
    "^NoPermission|user executing the script|ACL failure": (
        "denies this user a command or a key. Correct its ACL: docs/delivery.md has the least that the worker needs"
    ),
    "^OutOfMemory": "is full. Raise its maxmemory, or free some memory",
    "^ReadOnly|^MasterDown": (
        "is a read-only replica. After a failover the worker reconnects by itself. "
        "If this lasts, point the sink's url at the primary"
    ),
    "^Cluster|^Moved|^Ask|in cluster mode": "is a cluster, which is not supported. Use a Redis with one primary",
    "^BusyLoading": "is still loading its data",
    "^Timeout": "did not answer in time",
    "DB index is out of range": "has no database of that number. Correct the end of the sink's url",
}


class Server(NamedTuple):
    """What INFO says about a Redis. Managed services often forbid CONFIG, but INFO has the same facts."""

    run_id: str = ""
    evicted_keys: int = 0
    maxmemory_policy: str = "unknown"
    maxmemory: int = 0
    used_memory: int = 0

    @property
    def evictions(self) -> str:
        """Returns a value that changes whenever Redis may have evicted a key. It is empty if the ACL forbids INFO."""
        return self.run_id and f"{self.run_id} {self.evicted_keys}"

    @property
    def may_evict(self) -> bool:
        return bool(self.maxmemory) and self.maxmemory_policy != "noeviction"

    def has_room(self, batch_bytes: int) -> bool:
        """Returns whether enough memory is free to try a refill.

        A refill that does not fit leaves less than this free, so it is not repeated.
        """
        return not self.may_evict or self.maxmemory - self.used_memory > self.maxmemory // 5 + 2 * batch_bytes


class RedisSink:
    def __init__(
        self,
        url: str,
        prefix: str = "memory",
        *,
        name: str = "redis",
        batch_bytes: int = 2**18,
        timeout_seconds: float = 30,
        files: tuple[Path | None, ...] = (),
    ) -> None:
        """`name` is the sink's name in the config. `files` are the CA, the client's certificate and its key."""
        self._prefix, self._name, self._batch_bytes = prefix, name, batch_bytes
        self._label = f"Redis at {urlsplit(url).netloc.rpartition('@')[2]}"
        tls = zip(("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"), files, strict=False)
        self._client: Any = redis.Redis.from_url(
            url,
            protocol=2,
            encoding_errors="replace",
            socket_timeout=timeout_seconds * 0.9,  # Its own error then comes before the worker's timeout.
            retry=Retry(NoBackoff(), 0),
            **{option: str(path) for option, path in tls if path},
        )

    def position(self, stream: str) -> int:
        """Returns the stored position, and raises if another sink owns the stream's keys."""
        with self._explained():
            held, owner = self._client.hmget(self._index(stream), POSITION, OWNER)
        if owner not in (None, self._name.encode()):
            raise Retryable(
                f"{self._label} holds {stream} for the sink {owner.decode(errors='replace')}, under the same prefix. "
                f"Give {self._name} another prefix. Or, if it replaces that sink, take the keys over with "
                f"`consumer backfill {stream} --to {self._name}`."
            )
        return int(held or 0)

    def take_over(self, stream: str) -> None:
        """Makes this sink the owner of the stream's keys."""
        self._run(SET_FIELD, stream, field=OWNER, value=self._name)

    def write(self, batch: SinkBatch) -> None:
        # An index that starts here has lost nothing yet, so it needs no search until Redis next evicts a key.
        server = Server() if batch.previous else self.server()
        if batch.puts and server.evicted_keys and not (server.has_room(self._batch_bytes) or self._owns(batch.stream)):
            raise Retryable(
                f"{self._label} is nearly full, and evicts keys under the policy {server.maxmemory_policy}. "
                "It is not filled until a fifth of its memory is free. Raise its maxmemory, or set its "
                "maxmemory-policy to noeviction."
            )
        notes = [it.expires_at_millis and str(it.expires_at_millis) for it in batch.puts]
        written = self._run(
            FENCE + WRITE,
            batch.stream,
            [it.record_id for it in batch.puts] + [it.record_id for it in batch.removals],
            texts=[it.json for it in batch.puts],
            notes=notes + [it.reason == "skipped" and it.reason for it in batch.removals],
            held=str(batch.previous),
            position=str(batch.position),
            epoch=str(batch.epoch),
            checked=server.evictions or None,
        )
        if not written:
            raise Retryable(f"{self._label} holds another position than the one that this write follows.")

    def sweep(self, stream: str, epoch: int) -> None:
        """Removes the records of earlier epochs.

        It also removes keys that are named like records and have no entry, since the index may have been lost.
        """
        for ids in chain(self._indexed_ids(stream, except_epoch=epoch), self._stored_ids(stream, UUID)):
            self._run(SWEEP, stream, ids, epoch=epoch)

    def eviction(self, stream: str) -> Eviction | None:
        """Looks for a record that the index lists and Redis lacks, unless nothing was evicted since the last search."""
        server = self.server()
        with self._explained():
            if self._client.hget(self._index(stream), CHECKED) == (server.evictions or "unknown").encode():
                return None
        if any(self._run(FIND_MISSING, stream, ids) for ids in self._indexed_ids(stream)):
            return Eviction(
                f"{self._label} has evicted records of {stream}, under the policy {server.maxmemory_policy}.",
                has_room=bool(server.run_id) and server.has_room(self._batch_bytes),
            )
        self._run(SET_FIELD, stream, field=CHECKED, value=server.evictions)
        return None

    def report(self, status: SinkStatus) -> None:
        verified = status.verified_at_millis
        shown = {
            "source": status.source,
            "state": status.state,
            "reason": status.reason,
            "readable": status.readable,
            "verified_at": verified and timestamp(verified),
            "verified_at_millis": verified,
        }
        self._run(
            FENCE + REPORT,
            status.stream,
            held=str(status.position),
            json=msgspec.json.encode(shown).decode(),
            scope=msgspec.json.encode(status.scope, order="sorted").decode(),
            seconds=status.state not in LASTING_STATES and STATUS_SECONDS,
            dropped=status.state == "dropped",
        )

    def contents(self, stream: str) -> Iterator[Put]:
        """Yields the stream's records.

        A key is left out if its id has a colon and the index lacks it, since a sink with a longer prefix may own it.
        """
        for listed in self._stored_ids(stream, "*"):
            with self._explained():
                ids = [it for it in listed if ":" not in it or self._client.hexists(self._index(stream), it)]
            for start in range(0, len(ids), VALUES_AT_ONCE):
                for key, json, expiry in self._run(READ, stream, ids[start : start + VALUES_AT_ONCE]):
                    yield Put(key.decode(), json.decode(errors="replace"), max(expiry, 0) or None)

    def server(self) -> Server:
        """Returns what INFO says, or the defaults if the ACL forbids it, as the common rule -@dangerous does."""
        with self._explained(), contextlib.suppress(exceptions.NoPermissionError):
            info = self._client.info("server", "memory", "stats")
            return Server(**{field: info[field] for field in Server._fields if field in info})
        return Server()

    def try_out(self, near_stream: str) -> None:
        """Does all that the worker does, on keys of its own beside a stream's, and then removes them. For `doctor`."""
        stream = f"{near_stream}#doctor-{secrets.token_hex(4)}"
        self.sweep(stream, 0)
        try:
            self.take_over(stream)
            self.write(SinkBatch(stream, 0, 1, 1, [Put("probe", "{}", 2**53)]))
            self.report(SinkStatus(stream, self.position(stream), "following"))
            self._run(FIND_MISSING, stream, ["probe"])
            self._run(READ, stream, ["probe"])
        finally:
            self._run(SWEEP, stream, ["probe"], epoch=2)
            self.report(SinkStatus(stream, self.position(stream), "dropped"))

    def read(self, script: str, *arguments: object) -> Any:
        """Runs a script that only reads, for `Cache`. Any thread may call this.

        It takes a connection from the pool itself, since the client's own bookkeeping would add a tenth to each read.
        """
        with self._explained():
            connection = self._client.connection_pool.get_connection()
            try:
                connection.send_command(b"EVAL_RO", script, *arguments)
                return connection.read_response()
            finally:
                self._client.connection_pool.release(connection)

    def close(self) -> None:
        self._client.close()

    def _owns(self, stream: str) -> bool:
        """Returns whether `take_over` has run. If so, an operator wants the records however little memory is free."""
        with self._explained():
            return bool(self._client.hexists(self._index(stream), OWNER))

    def _index(self, stream: str) -> str:
        return f"{self._prefix}:{stream}#index"

    def _run(self, script: str, stream: str, ids: Sequence[str] = (), **given: object) -> Any:
        """Runs a script on the records with these ids. Its other arguments go as one value in MessagePack."""
        status = f"{self._prefix}:{stream}"
        keys = [self._index(stream), status, *(f"{status}:{it}" for it in ids), f"{self._prefix}:#streams"]
        packed = msgspec.msgpack.encode(given | {"stream": stream, "ids": ids, "owner": self._name})
        with self._explained():
            return self._client.eval(HEAD + script, len(keys), *keys, packed)

    def _indexed_ids(self, stream: str, except_epoch: int | None = None) -> Iterator[list[str]]:
        """Yields the ids in the index, a page at a time, without those that were last written in `except_epoch`."""
        left_out = str(except_epoch).encode()
        for page in self._pages(partial(self._client.hscan, self._index(stream))):
            fields = (it.decode(errors="replace") for it, entry in page.items() if entry.partition(b" ")[0] != left_out)
            yield [it for it in fields if it not in (POSITION, OWNER, CHECKED)]

    def _stored_ids(self, stream: str, pattern: str) -> Iterator[list[str]]:
        start = f"{self._prefix}:{stream}:"
        match = re.sub(r"[][*?\\]", r"\\\g<0>", start) + pattern
        for keys in self._pages(partial(self._client.scan, match=match, _type="string")):
            yield [key.decode(errors="replace").removeprefix(start) for key in keys]

    def _pages(self, scan: Any) -> Iterator[Any]:
        """Yields the pages of a SCAN or an HSCAN."""
        cursor = None
        while cursor != 0:
            with self._explained():
                cursor, page = scan(cursor or 0, count=KEYS_AT_ONCE)
            if page:
                yield page

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns the library's errors into ours. It also disconnects, so that the next try follows a failover."""
        try:
            yield
        except redis.RedisError as error:
            self._client.connection_pool.disconnect(inuse_connections=False)
            raise Retryable(f"{self._label} {cause_of(error)}.") from None


def cause_of(error: redis.RedisError) -> str:
    """Says what went wrong. The server's own text may echo a password or a record, so only its code is quoted."""
    kind = type(error).__name__
    for pattern, cause in CAUSES.items():
        if re.search(pattern, f"{kind}: {error}"):
            return cause
    if isinstance(error, redis.ConnectionError):
        return f"cannot be reached: {getattr(error.__context__, 'strerror', None) or 'the connection closed'}"
    code = re.match("[A-Z]{4,12} |", str(error))
    advice = "See its log. It must be Redis 7 or later, or Valkey, with scripts allowed"
    return f"answered with an error ({(code and code[0].strip()) or kind}). {advice}"
