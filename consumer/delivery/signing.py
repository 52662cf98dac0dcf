"""Standard Webhooks headers, under one secret or the two of a rotation."""

import base64
import hashlib
import logging
import re
from datetime import UTC, datetime
from pathlib import Path

from standardwebhooks import Webhook

from consumer.base.logs import log
from consumer.base.secrets import read_secret
from consumer.errors import Misconfigured

SECRET = re.compile(r"whsec_([A-Za-z0-9+/]{22,})={0,2}")  # 16 bytes at least


class Signer:
    """Reads its file for each message, so a swap needs no restart."""

    def __init__(self, webhook: str, path: Path) -> None:
        self._webhook, self._path = webhook, path
        self._secrets = self._read()
        self._complaint: str | None = None

    def headers(self, body: str, now: float) -> dict[str, str]:
        self._refresh()
        # The body has its stream, time and sequence, so the id needs no counter that a restore could set back.
        message_id = "msg_" + hashlib.sha256(f"{self._webhook} {body}".encode()).hexdigest()[:32]
        at = datetime.fromtimestamp(int(now), UTC)
        return {
            "webhook-id": message_id,
            "webhook-timestamp": str(int(now)),
            "webhook-signature": " ".join(secret.sign(message_id, at, body) for secret in self._secrets),
        }

    def _refresh(self) -> None:
        try:
            self._secrets, self._complaint = self._read(), None
        except Misconfigured as mistake:
            if mistake.message != self._complaint:
                said = f"Still signing with the old secret. {mistake.message}"
                log(logging.WARNING, "webhook_secret_unusable", said, webhook=self._webhook)
            self._complaint = mistake.message

    def _read(self) -> list[Webhook]:
        found = [SECRET.fullmatch(word) for word in read_secret(f"{self._webhook} secret", self._path).split()]
        encoded = [match[1] for match in found if match and len(match[1]) % 4 != 1]
        if len(encoded) != len(found) or len(found) > 2:
            raise Misconfigured(
                f"The secret of webhook {self._webhook} in {self._path} is malformed. The file takes one line, or two "
                "during a rotation, each whsec_ and at least 16 bytes in base64. To make one: "
                'echo "whsec_$(openssl rand -base64 32)"'
            )
        return [Webhook(base64.b64decode(text + "==")) for text in encoded]
