"""Sends requests to SteamCall, and maps each failure to a class of `consumer.errors`.

It can send nothing but GET, so it can never order a paid refresh.
"""

import contextlib
import re
from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import TypeVar
from urllib.parse import quote, urlencode

import msgspec

from consumer.base import jsontext
from consumer.base.files import Key
from consumer.base.logs import unquoted
from consumer.errors import Blocked, ConsumerError, Halt, Retryable
from consumer.model import Gap
from consumer.net import Endpoint, Network, Request, Response, retry_while_busy
from consumer.reasons import Reason
from consumer.sources import UNDECODABLE
from consumer.sources.steamcall import wire
from consumer.sources.steamcall.settings import SteamCallStream
from consumer.sources.steamcall.wire import violation
from consumer.text import printable

T = TypeVar("T")
REQUESTS_IN_FLIGHT = 4
EVENT_STREAM = "text/event-stream"
AS_OF_SLACK_MILLIS = 1000  # a checkpoint's time may be cut to whole seconds
NOTICE_CHARACTERS_MAX = 100
AUTHORITY = {
    401: "it does not know this key",
    403: "the key lacks customer.events.read.v1, or the Project's network policy does not admit us",
    404: "it knows no such Project or route, so check project_id and url",
    409: "the Project's state does not allow it, so check that its events are enabled",
}


class CursorRefused(Halt):
    """SteamCall cannot continue its events, or a listing, from our cursor."""


def refused(said: str) -> CursorRefused:
    return CursorRefused(Reason.RECOVERY_REQUIRED, f"{said}: SteamCall cannot go on from our cursor.")


def unauthorized(said: str) -> Blocked:
    advice = "The worker asks again when its key file changes, on a resume, or after a restart."
    return Blocked(Reason.UNAUTHORIZED, f"{said}. {advice}", retry_after=None)


class Client:
    def __init__(self, settings: SteamCallStream, endpoint: Endpoint, key: Key, network: Network) -> None:
        self.settings, self._key, self._runtime = settings, key, network.runtime
        self._origin, self._project = endpoint.origin, wire.PROJECT.format(project_id=settings.project_id)
        self._requests = network.pool(endpoint, "steamcall", REQUESTS_IN_FLIGHT)
        self._streams = network.pool(endpoint, f"stream of {settings.project_id}", 1)  # it holds its thread

    async def checkpoint(self) -> wire.Checkpoint:
        return await self._get("checkpoint", {}, wire.Checkpoint)

    async def coverage(self, cursor: str) -> wire.Coverage:
        """Returns the coverage notices that apply at a cursor.

        Raises `CursorRefused` unless events can continue from it.
        """
        return await self._get("replay", {"after": cursor, "limit": 1}, wire.Coverage)

    async def replay(self, after: str) -> wire.Replay:
        page = await self._get("replay", {"after": after, "limit": wire.PAGE_ITEMS_MAX}, wire.Replay)
        for item in page.items:
            if item.event.project_id != self.settings.project_id:
                raise violation(f"event {item.event.id} belongs to another Project")
        if page.has_more and (not page.items or page.items[-1].cursor == after):
            raise violation("a replay page promises more events, and does not move on")
        return page

    async def replay_to_present(self, after: str) -> AsyncIterator[wire.Replay]:
        """Yields pages of events up to the tip as it was at the start, so it ends however busy the Project is.

        Cursors have no order. So the tip counts as reached at its own cursor, or at an event that occurred after it.
        """
        tip = await self.checkpoint()
        present = wire.millis(tip.as_of) + AS_OF_SLACK_MILLIS
        while True:
            page = await self.replay(after)
            yield page
            if not page.has_more or any(item.cursor == tip.cursor for item in page.items):
                return
            if wire.millis(page.items[-1].event.occurred_at) > present:
                return
            after = page.items[-1].cursor

    async def listing(self, updated_since: str, page: str | None) -> wire.Listing:
        query = {"updated_since": updated_since, "limit": wire.PAGE_ITEMS_MAX, wire.PAGE_PARAMETER: page}
        return await self._get("refreshes", {name: value for name, value in query.items() if value}, wire.Listing)

    async def refresh(self, refresh_id: str) -> wire.Refresh | None:
        """Returns one refresh, or None for a 404.

        A restore can take a refresh away, but a 404 may also mean that the Project is gone.
        """
        response = await self._send(self._request("refresh", {}, refresh_id))
        if response.status == 404 and response.is_json_object:
            return None
        found = self._decoded("refresh", response, wire.Refresh)
        if found.refresh_id != refresh_id:
            raise violation(f"we asked for refresh {refresh_id} and got {found.refresh_id}")
        return found

    @contextlib.asynccontextmanager
    async def stream(self, after: str) -> AsyncIterator[AsyncIterator[bytes]]:
        """Opens the event stream at a cursor.

        Without a cursor, it would start at the present and skip the events before.
        """
        request = self._request("stream", {})
        headers = {**request.headers, "Accept": EVENT_STREAM, "Accept-Encoding": "identity", "Last-Event-ID": after}
        request = request._replace(headers=headers, seconds=self.settings.idle_seconds, streamed=True)
        async with self._streams.streaming() as (send, chunks):
            response = await retry_while_busy(partial(send, request), self._runtime, self.settings.timeout_seconds)
            if response.status != 200:
                raise self._failure("stream", response)
            if media_type(response.headers.get("content-type", "")) != EVENT_STREAM:
                raise Retryable(
                    f"{self._where('stream')} answered with something other than {EVENT_STREAM}. "
                    'If a proxy does that, set follow = "replay".'
                )
            yield chunks

    async def _get(self, route: str, query: Mapping[str, object], shape: type[T]) -> T:
        return self._decoded(route, await self._send(self._request(route, query)), shape)

    async def _send(self, request: Request) -> Response:
        return await retry_while_busy(partial(self._requests.send, request), self._runtime, request.seconds)

    def _request(self, route: str, query: Mapping[str, object], refresh_id: str = "") -> Request:
        path = self._project + wire.ROUTES[route].format(refresh_id=quote(refresh_id, safe=""))
        headers = {wire.KEY_HEADER: self._key.value, "Accept": "application/json", "Accept-Encoding": "gzip"}
        target = f"{path}?{urlencode(query)}" if query else path
        return Request(route, "GET", target, headers, seconds=self.settings.timeout_seconds)

    def _decoded(self, route: str, response: Response, shape: type[T]) -> T:
        if response.status != 200:
            raise self._failure(route, response)
        try:
            return jsontext.decode(response.body, shape)
        except msgspec.ValidationError as error:
            raise violation(f"in the answer of {self._where(route)}, {unquoted(error)}") from None
        except UNDECODABLE:
            raise Retryable(f"The answer of {self._where(route)} is not whole JSON. Check the url.") from None

    def _failure(self, route: str, response: Response) -> ConsumerError:
        """Returns the error that an unsuccessful answer stands for. Its class decides what the engine does next."""
        status, words = response.status, error_words(response.body)
        said = f"{self._where(route)} answered {status}" + (f" ({', '.join(words)})" if words else "")
        if status in (400, 404) and not response.is_json_object:
            return Retryable(
                f"{said}, and not in JSON, as a proxy may while the server restarts. "
                "If it lasts, check url and project_id."
            )
        if status in AUTHORITY:
            return unauthorized(f"{said}: {AUTHORITY[status]}")
        blames_cursor = route in ("replay", "stream") and wire.INVALID_REQUEST not in words
        # A listing that was interrupted for long has an `updated_since` that is now too old.
        if status == 410 or (status == 400 and (blames_cursor or route == "refreshes")):
            return refused(said)
        if status == 400:
            return violation(said)
        if status < 400:
            return Retryable(f"{said}. No redirect is followed, so check the url.")
        return Retryable(f"{said}.", retry_after=response.retry_after(self._runtime.now()))

    def _where(self, route: str) -> str:
        return self._origin + self._project + wire.ROUTES[route]


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def error_words(body: bytes) -> list[str]:
    """Returns the code and the reason of an error answer. Its message is left out, because it may quote the key."""
    with contextlib.suppress(*UNDECODABLE):
        error = msgspec.json.decode(body, type=wire.ErrorAnswer).error
        return [it for it in (error.code, error.reason) if isinstance(it, str) and re.fullmatch("[a-z_]{1,40}", it)]
    return []


def notice_text(text: str) -> str:
    """Returns the server's text from a notice, cut short and made printable."""
    return printable(text[:NOTICE_CHARACTERS_MAX]).replace("`", "'")  # Backticks mark the commands that we suggest.


def gaps_of(page: wire.Coverage) -> list[Gap]:
    """Returns a gap for each of the page's coverage notices."""
    return [
        Gap(
            notice_text(notice.kind), notice.start and notice_text(notice.start), notice.end and notice_text(notice.end)
        )
        for notice in page.coverage or ()
    ]
