"""The settings of what a stream's log is sent to: webhooks and sinks."""

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from consumer.base.secrets import read_secret
from consumer.config import values
from consumer.config.remote import Remote, Section
from consumer.errors import Misconfigured
from consumer.net.network import Endpoint
from consumer.net.tls import TlsFiles

ENVELOPE_BYTES_MAX = 352  # of a message, with the longest name of a stream
MessageType = Literal["records.changed", "stream.halted", "stream.resumed", "stream.reconciled"]


class WebhookSettings(Remote):
    url: values.Url = Field(repr=False)
    secret_file: values.File
    streams: tuple[str, ...] | None = None
    types: tuple[MessageType, ...] | None = None
    start: Literal["beginning", "now"] = "beginning"
    message_bytes_max: int = Field(256 * 1024, ge=1024, le=16 * 2**20)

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

    url: str | None = Field(None, repr=False)
    url_file: values.File | None = None
    prefix: values.Identifier = "memory"
    ca_file: values.File | None = None
    client_cert_file: values.File | None = None
    client_key_file: values.File | None = None
    sink: Annotated[str, AfterValidator(values.matching(r"\w+(\.\w+)*:\w+", 'of the form "module:Class"'))] | None = (
        None
    )
    options: dict[str, Any] = Field({}, repr=False)
    streams: tuple[str, ...] | None = None
    bytes_max: int = Field(256 * 1024, alias="batch_bytes_max", ge=1024, le=16 * 2**20)
    timeout_seconds: float = Field(30, gt=0, le=600)

    @model_validator(mode="after")
    def of_one_kind(self) -> Self:
        if [self.url, self.url_file, self.sink].count(None) != 2:
            raise ValueError("needs exactly one of url, url_file and sink")
        if misplaced := self.model_fields_set & ({"prefix", *TlsFiles._fields} if self.sink else {"options"}):
            raise ValueError(f"has {min(misplaced)}, which is for {'Redis' if self.sink else 'a class'}. Remove it")
        if self.url is not None and (mistake := self._mistake_in(self.url)):
            raise ValueError(f"url {mistake}")
        return self

    def takes(self, message_type: str) -> bool:
        return message_type == "records.changed"

    def endpoint(self) -> Endpoint:
        """Reads the files that the settings name. A user's own sink has no URL."""
        url = read_secret("sink's URL", self.url_file) if self.url_file else self.url or ""
        if self.url_file and (mistake := self._mistake_in(url)):
            raise Misconfigured(f"The URL in {self.url_file} {mistake}.")
        return Endpoint(url, TlsFiles.read(self.ca_file, self.client_cert_file, self.client_key_file))

    def keyspace(self) -> object:
        """Equal for two sinks that would write a stream to the same keys of one Redis, whoever they log in as."""
        try:
            url = read_secret("sink's URL", self.url_file) if self.url_file else self.url
        except Misconfigured:  # most commands need no sink, and the others say so
            url = None
        if url is None or self._mistake_in(url):
            return self.url_file and (self.url_file, self.prefix)
        parts = urlsplit(url)
        return parts.hostname, parts.port or 6379, int(parts.path[1:] or 0), self.prefix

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
