"""Imitates SteamCall's project events: the checks that every route shares, and signed webhook deliveries."""

import hmac
import re
import time
from base64 import urlsafe_b64decode
from collections.abc import Callable, Mapping
from itertools import islice
from typing import ClassVar

from ..service import Refusal, Reply, Request, base64url, new_hex, new_secret
from . import history
from .history import Event, refusal
from .project import Project
from .routes import PROJECT, ROUTES, json_reply


class SteamCall(Project):
    """A stand-in SteamCall server with one project, which threads can share.

    The same seed and clock always give the same answers. The clock returns Unix seconds.
    """

    STATUSES: ClassVar[Mapping[str, int]] = history.STATUSES

    def __init__(self, clock: Callable[[], float] = time.time, seed: int = 0) -> None:
        super().__init__(clock, seed)
        self.key = self.issue_key()
        self.signing_keys: dict[str, str] = {}  # secrets by key id, the current one first
        self.rotate_signing_key()
        self._window = self._requests_in_window = 0

    def rotate_signing_key(self, keep_previous: bool = True) -> None:
        with self.lock:
            previous = dict(islice(self.signing_keys.items(), 1 if keep_previous else 0))
            self.signing_keys = {f"whk_{new_hex(self.random)}": new_secret(self.random)} | previous

    def webhook(self, event: Event | None = None, timestamp: int | None = None) -> tuple[dict[str, str], bytes]:
        """Returns the headers and body of a delivery of `event`, or of a test delivery. It sends nothing."""
        with self.lock:
            now = self.now_millis()
            if event is None:
                data = {"message": "SteamCall test delivery"}
                event = Event.of(f"evt_{new_hex(self.random)}", "webhook.test", self.project_id, now, data)
            seconds = now // 1000 if timestamp is None else timestamp
            return signed_headers(self.signing_keys, event.id, event.json, seconds), event.json

    def route_of(self, path: str) -> str:
        path = re.sub(r"^/v2/projects/[^/]+", PROJECT, path)
        return re.sub(r"/refreshes/[^/]+$", "/refreshes/{refresh_id}", path)

    def error_reply(self, refusal: Refusal) -> Reply:
        reply = json_reply({"error": refusal.error}, refusal.status)
        reply.headers |= refusal.headers
        return reply

    def answer(self, request: Request) -> Reply:
        route = ROUTES.get(self.route_of(request.path))
        if route is None:
            raise refusal("not_found", "There is no such route.")
        if request.method != "GET":
            raise Refusal(405, "invalid_request", "This route takes only GET.")
        can_read = self.keys.get(request.headers.get("x-api-key", ""))
        if can_read is None:
            raise refusal("unauthenticated", "A valid credential is required.")
        if request.path.split("/")[3] != self.project_id:
            raise refusal("not_found", "There is no such project.")
        if not can_read:
            raise refusal("forbidden", "The credential may not read events.")
        self._enforce_rate_limit()
        return route(self, request)

    def _enforce_rate_limit(self) -> None:
        window, elapsed = divmod(self.now_millis() // 1000, self.limits.window_seconds)
        if window != self._window:
            self._window, self._requests_in_window = window, 0
        self._requests_in_window += 1
        allowed = self.limits.requests_per_window
        if allowed is not None and self._requests_in_window > allowed:
            limited = refusal("rate_limited", "There have been too many requests.")
            limited.headers["retry-after"] = str(self.limits.window_seconds - elapsed)
            raise limited


def signed_headers(secrets: Mapping[str, str], event_id: str, body: bytes, seconds: int) -> dict[str, str]:
    """Returns a delivery's headers, with one signature for each of the `secrets`, which are keyed by key id."""
    message = f"{seconds}.{event_id}.".encode() + body
    signatures = (
        f"v1:{key_id}:{base64url(hmac.digest(urlsafe_b64decode(secret + '='), message, 'sha256'))}"
        for key_id, secret in secrets.items()
    )
    return {
        "content-type": "application/json",
        "webhook-id": event_id,
        "webhook-timestamp": str(seconds),
        "webhook-signature": " ".join(signatures),
    }
