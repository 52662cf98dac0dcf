"""The settings of what a stream's log is sent to: webhooks and sinks."""

import re
from dataclasses import field
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from consumer.base.secrets import read_secret
from consumer.config import values
from consumer.config.remote import Remote
from consumer.config.section import Section
from consumer.errors import Misconfigured
from consumer.net.network import Endpoint
from consumer.net.tls import TlsFiles

ENVELOPE_BYTES_MAX = 352  # of a message, with the longest name of a stream
MessageType = Literal["records.changed", "stream.halted", "stream.resumed", "stream.reconciled"]
BatchBytes = Annotated[int, values.within(1024, 16 * 2**20)]
PREFIX = "memory"


class WebhookSettings(Remote):
    url: values.Url = field(repr=False)
    secret_file: values.File
    streams: tuple[str, ...] | None = None
    types: tuple[MessageType, ...] | None = None
    start: Literal["beginning", "now"] = "beginning"
    message_bytes_max: BatchBytes = 256 * 1024

    @property
    def bytes_max(self) -> int:
        """Of the records in a message."""
        return self.message_bytes_max - ENVELOPE_BYTES_MAX

    def takes(self, message_type: str) -> bool:
        return self.types is None or message_type in self.types

    def reserved_headers(self) -> tuple[str, ...]:
        login = ["authorization"] if "@" in urlsplit(self.url).netloc else []
        return ("webhook-id", "webhook-timestamp", "webhook-signature", *login)


class SinkSettings(Section):
    """Redis, by `url` or `url_file`, or a user's own `sink`."""

    url: str | None = field(default=None, repr=False)
    url_file: values.File | None = None
    prefix: values.Identifier = PREFIX
    ca_file: values.File | None = None
    client_cert_file: values.File | None = None
    client_key_file: values.File | None = None
    sink: Annotated[str, values.matching(r"\w+(\.\w+)*:\w+", 'of the form "module:Class"')] | None = None
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    streams: tuple[str, ...] | None = None
    batch_bytes_max: BatchBytes = 256 * 1024
    timeout_seconds: Annotated[float, values.positive(600)] = 30

    def check(self) -> None:
        if [self.url, self.url_file, self.sink].count(None) != 2:
            raise ValueError("needs exactly one of url, url_file and sink")
        given = {name for name, value in vars(self).items() if value and (name, value) != ("prefix", PREFIX)}
        if misplaced := given & ({"prefix", *TlsFiles._fields} if self.sink else {"options"}):
            raise ValueError(f"has {min(misplaced)}, which is for {'Redis' if self.sink else 'a class'}. Remove it")
        if self.url is not None and (mistake := self._mistake_in(self.url)):
            raise ValueError(f"url {mistake}")

    @property
    def bytes_max(self) -> int:
        return self.batch_bytes_max

    def takes(self, message_type: str) -> bool:
        return message_type == "records.changed"

    def endpoint(self) -> Endpoint:
        """Reads the files that the settings name. A user's own sink has no URL."""
        url = read_secret("sink's URL", self.url_file) if self.url_file else self.url or ""
        if self.url_file and (mistake := self._mistake_in(url)):
            raise Misconfigured(f"The URL in {self.url_file} {mistake}.")
        return Endpoint(url, TlsFiles.read(self.ca_file, self.client_cert_file, self.client_key_file))

    def _mistake_in(self, url: str) -> str | None:
        try:
            valid: object = re.fullmatch(r"rediss?://[^/?#\s]+(/\d{0,5})?", url) and urlsplit(url).port != 0
            valid = valid and (urlsplit(url).hostname or "").encode("idna")
        except ValueError:
            valid = False
        if not valid:
            return "must be like redis://user:password@host:6379/0, or rediss:// for TLS. Percent-encode the password"
        if (self.ca_file or self.client_cert_file or self.client_key_file) and not url.startswith("rediss:"):
            return "must start with rediss://, since the sink has certificates"
        return None
