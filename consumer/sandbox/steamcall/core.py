"""The service around a project: the checks that every route shares, and webhook deliveries."""

import re
import time
from collections.abc import Callable, Mapping
from itertools import islice
from typing import ClassVar

from ..chance import new_hex, new_secret
from ..reply import Refusal, Reply, Request
from . import errors
from .errors import refusal
from .history import Event
from .project import Project
from .routes import PROJECT, ROUTES, json_reply
from .webhooks import signed_headers


class SteamCall(Project):
    """Deterministic for a seed and a clock, which gives Unix seconds. Safe to share between threads."""

    STATUSES: ClassVar[Mapping[str, int]] = errors.STATUSES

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
        """The headers and body of a delivery of `event`, or of a test delivery. Nothing is sent."""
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
        self._charge_request()
        return route(self, request)

    def _charge_request(self) -> None:
        window, elapsed = divmod(self.now_millis() // 1000, self.limits.window_seconds)
        if window != self._window:
            self._window, self._requests_in_window = window, 0
        self._requests_in_window += 1
        allowed = self.limits.requests_per_window
        if allowed is not None and self._requests_in_window > allowed:
            limited = refusal("rate_limited", "There have been too many requests.")
            limited.headers["retry-after"] = str(self.limits.window_seconds - elapsed)
            raise limited
