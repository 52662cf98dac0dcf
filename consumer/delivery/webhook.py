"""Builds, signs and posts a webhook's messages, and interprets the receiver's answers."""

import asyncio
import base64
import contextlib
import hashlib
import logging
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated
from urllib.parse import unquote, unquote_to_bytes, urlsplit, urlunsplit

import msgspec
import standardwebhooks

from consumer.base.files import read_secret
from consumer.base.logs import LogOnce
from consumer.base.runtime import Runtime
from consumer.config import WebhookSettings
from consumer.delivery.plan import (
    POSITION_LIMIT,
    RECONCILED,
    RECORDS,
    Alert,
    Message,
    MessageRefused,
    OutOfStep,
    Target,
)
from consumer.errors import Misconfigured, Retryable
from consumer.net import Network, Request, Response
from consumer.store.streams import as_json
from consumer.text import printable, timestamp

SECRET = re.compile(r"whsec_([A-Za-z0-9+/]{22,})={0,2}")  # This is at least 16 bytes in base64.
READ_SECONDS = 1
REQUESTS_MAX = 4  # The most requests in flight to one webhook. Each is for a different stream.
ANSWER_CHARACTERS = 200
REFUSALS = (400, 413, 422)


class Conflict(msgspec.Struct):
    """The body of a 409, in which a receiver names the last sequence that it stored."""

    sequence: Annotated[int, msgspec.Meta(ge=0, lt=POSITION_LIMIT)]


class Webhook(Target):
    """A target that is sent signed HTTP requests."""

    kind = "webhook"
    retry_seconds_max = 60

    def __init__(self, name: str, settings: WebhookSettings, network: Network) -> None:
        super().__init__(name, settings, REQUESTS_MAX)
        self.from_now = settings.start == "now"
        self._runtime, self._signer = network.runtime, Signer(name, settings.secret_file, network.runtime)
        self._headers = {"Content-Type": "application/json"}
        parts = urlsplit(settings.url)
        user, _, host = parts.netloc.rpartition("@")
        login = base64.b64encode(unquote_to_bytes(user if ":" in user else f"{user}:")).decode() if user else ""
        if login:
            self._headers["Authorization"] = f"Basic {login}"
        self._endpoint = settings.endpoint(urlunsplit(parts._replace(netloc=host, fragment="")))
        in_url = re.split("[/&=:]", f"{user}/{parts.path}/{parts.query}")
        self._secrets = {*in_url, *map(unquote, in_url), login}
        self._secrets.update(word for _, value in self._endpoint.headers for word in value.split())
        network.connect(self._endpoint).close()  # This sends nothing, but it shows a bad ca_file now.
        self._pool = network.pool(self._endpoint, f"webhook {name}", REQUESTS_MAX)

    async def send(self, message: Message | Alert) -> None:
        body = body_of(message)
        headers = self._headers | await self._signer.headers(body, self._runtime.now())
        answer = await self._pool.send(
            Request("webhook", "POST", "", headers, body.encode(), self.settings.timeout_seconds)
        )
        if not 200 <= answer.status < 300:
            raise self._failure(answer)

    def _failure(self, answer: Response) -> Retryable:
        """Turns an answer into an error. The message quotes none of the answer, which may echo a record or the URL."""
        said = f"{self._endpoint.origin} answered {answer.status}."
        if answer.status in REFUSALS:
            return MessageRefused(said, excerpt(answer.body, self._secrets))
        if answer.status == 409:
            with contextlib.suppress(ValueError, RecursionError):
                return OutOfStep(said, msgspec.json.decode(answer.body, type=Conflict).sequence)
        hint = " Redirects are not followed: correct the url." if 300 <= answer.status < 400 else ""
        return Retryable(said + hint, retry_after=answer.retry_after(self._runtime.now()))


class Signer:
    """Signs a webhook's messages. It reads the secret's file again for each one, so a swap needs no restart."""

    def __init__(self, webhook: str, path: Path, runtime: Runtime) -> None:
        self._webhook, self._path = webhook, path
        self._secrets, self._log_once = self._read(), LogOnce()
        # The file has a thread of its own, so that a mount that hangs holds up nothing else.
        self._executor = runtime.executor(f"file {path}", 1, watched=False)
        self._reading: asyncio.Future[None] | None = None

    async def headers(self, body: str, now: float) -> dict[str, str]:
        """Returns the headers for a body. While the file does not answer, the last good secrets sign it."""
        if self._reading is None or self._reading.done():
            self._reading = self._executor.submit(self._refresh)
            await asyncio.wait([self._reading], timeout=READ_SECONDS)
        # The id is a digest of the body. A counter would repeat ids after a restore of the mirror.
        message_id = "msg_" + hashlib.sha256(f"{self._webhook} {body}".encode()).hexdigest()[:32]
        at = datetime.fromtimestamp(int(now), UTC)
        return {
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now)),
            "webhook-signature": " ".join(secret.sign(message_id, at, body) for secret in self._secrets),
        }

    def _refresh(self) -> None:
        """Reads the file again. If it cannot be used, this keeps the old secrets and warns once."""
        try:
            self._secrets = self._read()
            self._log_once.reset()
        except Misconfigured as mistake:
            said = f"Still signing with the old secret. {mistake.message}"
            self._log_once(logging.WARNING, "webhook_secret_unusable", said, webhook=self._webhook)

    def _read(self) -> list[standardwebhooks.Webhook]:
        found = [SECRET.fullmatch(word) for word in read_secret(f"{self._webhook} secret", self._path).split()]
        encoded = [match[1] for match in found if match and len(match[1]) % 4 != 1]
        if len(encoded) != len(found) or len(found) > 2:
            raise Misconfigured(
                f"The secret of webhook {self._webhook} in {self._path} is malformed. The file takes one line, or two "
                "during a rotation, each whsec_ and at least 16 bytes in base64. To make one: "
                'echo "whsec_$(openssl rand -base64 32)"'
            )
        return [standardwebhooks.Webhook(base64.b64decode(text + "==")) for text in encoded]


def body_of(message: Message | Alert) -> str:
    """Returns a message's JSON, which is the same each time. A record's own JSON is joined in as text, unchanged."""
    if isinstance(message, Alert):
        head = {"type": f"stream.{message.entry.kind}", "timestamp": timestamp(message.entry.at_millis)}
        return as_json(head | {"data": {"stream": message.stream, **message.entry.detail}})
    head = {"type": RECORDS if message.entries else RECONCILED, "timestamp": timestamp(message.sequence // 1000)}
    data = {"stream": message.stream, **message.notice, "epoch": message.end.epoch}
    envelope = as_json(head | {"data": data | {"sequence": message.sequence, "previous": message.previous}})
    if not message.entries:
        return envelope
    removals = [{"record_id": it.record_id, "reason": it.reason} for it in message.entries if it.reason]
    return f'{envelope[:-2]},"puts":[{",".join(message.texts)}],"removals":{as_json(removals)}}}}}'


def excerpt(answer: bytes, secrets: Iterable[str]) -> str:
    """Returns the start of a receiver's answer, with any secret of ours that it echoes hidden."""
    text = answer[: 100 * ANSWER_CHARACTERS].decode(errors="replace")
    for secret in sorted((it for it in secrets if len(it) > 4), key=len, reverse=True):
        text = text.replace(secret, "***")
    return printable(" ".join(text.split())[:ANSWER_CHARACTERS])
