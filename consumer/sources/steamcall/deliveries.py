"""Checks SteamCall's webhook deliveries.

Their headers look like those of Standard Webhooks, but they are signed differently.
"""

import base64
import hashlib
import hmac
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from consumer.base.files import read_secret
from consumer.errors import InvalidDelivery, Misconfigured
from consumer.sources import UNDECODABLE
from consumer.sources.steamcall import wire
from consumer.sources.steamcall.client import media_type

BODY_BYTES_MAX = 16_384
HEADER_CHARACTERS_MAX = 4096
TOLERANCE_SECONDS = 300
HEADERS = ("content-type", "webhook-id", "webhook-timestamp", "webhook-signature")
# 32 bytes in canonical unpadded base64url, whose last character has two spare bits that must be zero.
KEYED_BYTES = r"(whk_[0-9a-f]{32})%s([A-Za-z0-9_-]{42}[AEIMQUYcgkosw048])"
KEY_LINE = re.compile(KEYED_BYTES % r"[ \t]+")
SIGNATURE = re.compile("v1:" + KEYED_BYTES % ":")


class Delivery(NamedTuple):
    """An event that SteamCall has pushed to us."""

    event_id: str
    digest: str  # of the body as it was sent
    event: str | None  # None for a test delivery


def read_keys(path: Path) -> dict[str, bytes]:
    """Reads the signing keys, and returns them by id."""
    lines = [line.strip() for line in read_secret("webhook keys", path).split("\n") if line.strip()]
    keys = {found[1]: decoded(found[2]) for found in map(KEY_LINE.fullmatch, lines) if found}
    if len(keys) != len(lines):
        raise Misconfigured(
            f"The webhook keys file {path} must have one line for each key: its id (whk_ and 32 hex digits), "
            "a space, and its secret of 43 characters. Correct it."
        )
    return keys


def accept(
    headers: Sequence[tuple[str, str]], body: bytes, keys: Mapping[str, bytes], project_id: str, now: float
) -> Delivery:
    """Checks a delivery and returns it, or raises `InvalidDelivery`.

    Header names must be in lower case. The body is parsed only after its signature has been verified.
    """
    if sum(len(name) + len(value) for name, value in headers) > HEADER_CHARACTERS_MAX:
        raise InvalidDelivery(f"The headers are over {HEADER_CHARACTERS_MAX:,} characters.")
    content_type, event_id, sent_at, signatures = (single_header(headers, name) for name in HEADERS)
    if media_type(content_type) != "application/json":
        raise InvalidDelivery("The content type is not application/json.")
    if not re.fullmatch("[0-9]{1,12}", sent_at) or abs(now - int(sent_at)) > TOLERANCE_SECONDS:
        raise InvalidDelivery(f"The timestamp is not within {TOLERANCE_SECONDS} s of our clock.")
    require_signed(f"{sent_at}.{event_id}.".encode() + body, signatures, keys)
    try:
        envelope = msgspec.json.decode(body, type=wire.Envelope)
        event = None if envelope.type == wire.TEST_TYPE else msgspec.json.decode(body, type=wire.RefreshEvent)
    except UNDECODABLE:
        raise InvalidDelivery("The body is not an event that we know.") from None
    if envelope.id != event_id:
        raise InvalidDelivery("The body's id is not the webhook-id.")
    if envelope.project_id != project_id:
        raise InvalidDelivery("The event belongs to another Project.")
    return Delivery(event_id, hashlib.sha256(body).hexdigest(), msgspec.json.encode(event).decode() if event else None)


def single_header(headers: Sequence[tuple[str, str]], wanted: str) -> str:
    values = [value for name, value in headers if name == wanted]
    if len(values) != 1:
        raise InvalidDelivery(f"The header {wanted} must come exactly once.")
    return values[0]


def require_signed(message: bytes, header: str, keys: Mapping[str, bytes]) -> None:
    """Raises unless one of the header's signatures was made with one of our keys."""
    entries = header.split(" ")
    signatures = {found[1]: decoded(found[2]) for found in map(SIGNATURE.fullmatch, entries) if found}
    if len(signatures) != len(entries) or len(entries) > 2:
        raise InvalidDelivery("The signature header is not one or two v1 entries with distinct key ids.")
    if not any(
        hmac.compare_digest(hmac.digest(keys[key_id], message, "sha256"), signature)
        for key_id, signature in signatures.items()
        if key_id in keys
    ):
        raise InvalidDelivery("No signature matches a key of ours.")


def decoded(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "=")
