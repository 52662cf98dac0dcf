"""A webhook as a target: the bodies of its messages, how they are posted, and what the answers mean."""

import asyncio
import base64
import contextlib
import re
from collections.abc import Iterable
from typing import Annotated
from urllib.parse import unquote, unquote_to_bytes, urlsplit, urlunsplit

import msgspec

from consumer.base.text import printable, timestamp
from consumer.config import WebhookSettings
from consumer.delivery.signing import Signer
from consumer.delivery.target import POSITION_LIMIT, RECONCILED, RECORDS, Alert, Message, OutOfStep, Refused
from consumer.errors import Retryable
from consumer.net.network import Network, Request, Response
from consumer.store.streams import as_json

REQUESTS_MAX = 4  # in flight to one webhook, each for another stream
ANSWER_CHARACTERS = 200
REFUSALS = (400, 413, 422)


class Conflict(msgspec.Struct):
    sequence: Annotated[int, msgspec.Meta(ge=0, lt=POSITION_LIMIT)]


class Webhook:
    kind = "webhook"
    retry_seconds_max: float = 60

    def __init__(self, name: str, settings: WebhookSettings, network: Network) -> None:
        self.name, self.from_now, self.timeout_seconds = name, settings.start == "now", settings.timeout_seconds
        self.bytes_max = settings.bytes_max
        self.slots, self._settings = asyncio.Semaphore(REQUESTS_MAX), settings
        self._runtime, self._signer = network.runtime, Signer(name, settings.secret_file)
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
        network.connect(self._endpoint).close()  # sends nothing, but shows a bad ca_file now
        self._pool = network.pool(self._endpoint, f"webhook {name}", REQUESTS_MAX)

    def takes(self, message_type: str) -> bool:
        return self._settings.takes(message_type)

    async def send(self, message: Message | Alert) -> None:
        body = body_of(message)
        headers = self._headers | self._signer.headers(body, self._runtime.now())
        answer = await self._pool.send(Request("webhook", "POST", "", headers, body.encode(), self.timeout_seconds))
        if not 200 <= answer.status < 300:
            raise self._failure(answer)

    def _failure(self, answer: Response) -> Retryable:
        """Its message quotes no part of the answer, which may echo a record or the URL."""
        said = f"{self._endpoint.origin} answered {answer.status}."
        if answer.status in REFUSALS:
            return Refused(said, excerpt(answer.body, self._secrets))
        if answer.status == 409:
            with contextlib.suppress(ValueError, RecursionError):
                return OutOfStep(said, msgspec.json.decode(answer.body, type=Conflict).sequence)
        hint = " Redirects are not followed: correct the url." if 300 <= answer.status < 400 else ""
        return Retryable(said + hint, retry_after=answer.retry_after(self._runtime.now()))


def body_of(message: Message | Alert) -> str:
    """The same message always has the same body. A record's JSON is joined in as text, unchanged."""
    if isinstance(message, Alert):
        data = {"stream": message.stream, **message.detail}
        return as_json({"type": message.type, "timestamp": timestamp(message.at_millis), "data": data})
    head = {"type": RECORDS if message.changes else RECONCILED, "timestamp": timestamp(message.sequence // 1000)}
    data = {"stream": message.stream, **message.notice, "epoch": message.end.epoch}
    envelope = as_json(head | {"data": data | {"sequence": message.sequence, "previous": message.previous}})
    if not message.changes:
        return envelope
    removals = [{"record_id": it.record_id, "reason": it.reason} for it in message.changes.entries if it.reason]
    return f'{envelope[:-2]},"puts":[{",".join(message.changes.texts)}],"removals":{as_json(removals)}}}}}'


def excerpt(answer: bytes, secrets: Iterable[str]) -> str:
    text = answer[: 100 * ANSWER_CHARACTERS].decode(errors="replace")
    for secret in sorted((it for it in secrets if len(it) > 4), key=len, reverse=True):
        text = text.replace(secret, "***")
    return printable(" ".join(text.split())[:ANSWER_CHARACTERS])
