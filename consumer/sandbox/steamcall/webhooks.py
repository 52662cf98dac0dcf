"""Signs webhook deliveries."""

import hmac
from base64 import urlsafe_b64decode
from collections.abc import Mapping

from ..chance import base64url


def signed_headers(secrets: Mapping[str, str], event_id: str, body: bytes, seconds: int) -> dict[str, str]:
    """`secrets` are by key id, and each one adds a signature."""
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
