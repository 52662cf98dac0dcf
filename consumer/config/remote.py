"""What every section of the config is built on, and the settings of an HTTP connection."""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from consumer.config import headers as extra_headers
from consumer.config import values
from consumer.net.network import Endpoint
from consumer.net.tls import TlsFiles


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Remote(Section):
    """How to reach a server."""

    url: str = Field(repr=False)
    allow_plain_http: bool = False
    ca_file: values.File | None = None
    client_cert_file: values.File | None = None
    client_key_file: values.File | None = None
    headers: dict[str, str] = Field({}, repr=False)
    header_files: dict[str, values.File] = {}
    proxy: values.Url | None = Field(None, repr=False)
    timeout_seconds: float = Field(30, gt=0, le=50)

    @model_validator(mode="after")
    def encrypted(self) -> Self:
        local = values.is_loopback(self.url) and values.is_loopback(self.proxy or self.url)
        if self.url.startswith("http:") and not local and not self.allow_plain_http:
            raise ValueError("uses plain http off loopback. Use https, or set allow_plain_http = true")
        return self

    @model_validator(mode="after")
    def usable_at_a_gateway(self) -> Self:
        if self.client_key_file and not self.client_cert_file:
            raise ValueError("has a client key and no certificate. Add client_cert_file")
        if self.client_cert_file and not self.url.startswith("https:"):
            raise ValueError("has a client certificate, which needs an https url")
        extra_headers.check(self.headers, self.header_files, self.reserved_headers())
        return self

    def reserved_headers(self) -> tuple[str, ...]:
        """In lower case, those that its own protocol sets."""
        return ()

    def endpoint(self, url: str | None = None) -> Endpoint:
        """Reads the files that the settings name, so two endpoints differ if one of those has changed."""
        secret = {name: extra_headers.read(name, path) for name, path in self.header_files.items()}
        tls = TlsFiles.read(self.ca_file, self.client_cert_file, self.client_key_file)
        return Endpoint(url or self.url, tls, self.proxy, tuple((self.headers | secret).items()))
