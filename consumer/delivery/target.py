"""One receiver: how a message is posted to it, and what its answer means."""

import asyncio
import base64
from collections.abc import Collection
from urllib.parse import unquote_to_bytes, urlsplit, urlunsplit

from consumer.config import Config, WebhookSettings
from consumer.delivery.signing import Signer
from consumer.errors import Retryable
from consumer.net.network import Network, Request

REQUESTS_MAX = 4  # in flight to one webhook, each for another stream


class Target:
    def __init__(self, name: str, settings: WebhookSettings, network: Network) -> None:
        self.name, self.settings = name, settings
        self.slots = asyncio.Semaphore(REQUESTS_MAX)
        self._runtime, self._signer = network.runtime, Signer(name, settings.secret_file)
        self._headers = {"Content-Type": "application/json"}
        parts = urlsplit(settings.url)
        user, _, host = parts.netloc.rpartition("@")
        if user:
            login = unquote_to_bytes(user if ":" in user else f"{user}:")
            self._headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        url = urlunsplit(parts._replace(netloc=host, fragment=""))
        self._endpoint = settings.endpoint(url)
        network.connect(self._endpoint).close()  # sends nothing, but shows a bad ca_file now
        self._pool = network.pool(self._endpoint, f"webhook {name}", REQUESTS_MAX)

    async def post(self, body: str) -> None:
        """Raises `Retryable` unless the answer is 2xx. No part of the answer is quoted: it may echo the URL."""
        headers = self._headers | self._signer.headers(body, self._runtime.now())
        answer = await self._pool.send(
            Request("webhook", "POST", "", headers, body.encode(), self.settings.timeout_seconds)
        )
        if not 200 <= answer.status < 300:
            hint = " Redirects are not followed: correct the url." if 300 <= answer.status < 400 else ""
            said = f"{self._endpoint.origin} answered {answer.status}.{hint}"
            raise Retryable(said, retry_after=answer.retry_after(self._runtime.now()))


def targets_of(config: Config, streams: Collection[str], network: Network) -> dict[tuple[str, str], Target]:
    """By stream and webhook. Only the secrets that these streams need are read."""
    routes = [(stream, name) for stream in streams for name in config.webhooks_of(stream)]
    targets = {name: Target(name, config.webhooks[name], network) for name in dict.fromkeys(n for _, n in routes)}
    return {(stream, name): targets[name] for stream, name in routes}
