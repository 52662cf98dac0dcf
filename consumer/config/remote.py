"""The settings of an HTTP connection."""

from dataclasses import field
from typing import Annotated

from consumer.config import headers as extra_headers
from consumer.config import values
from consumer.config.section import Section
from consumer.net.network import Endpoint
from consumer.net.tls import TlsFiles


class Remote(Section):
    """How to reach a server."""

    url: str = field(repr=False)
    allow_plain_http: bool = False
    ca_file: values.File | None = None
    client_cert_file: values.File | None = None
    client_key_file: values.File | None = None
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    header_files: dict[str, values.File] = field(default_factory=dict)
    proxy: values.Url | None = field(default=None, repr=False)
    timeout_seconds: Annotated[float, values.positive(50)] = 30

    def check(self) -> None:
        local = values.is_loopback(self.url) and values.is_loopback(self.proxy or self.url)
        if self.url.startswith("http:") and not local and not self.allow_plain_http:
            raise ValueError("uses plain http off loopback. Use https, or set allow_plain_http = true")
        if self.client_key_file and not self.client_cert_file:
            raise ValueError("has a client key and no certificate. Add client_cert_file")
        if self.client_cert_file and not self.url.startswith("https:"):
            raise ValueError("has a client certificate, which needs an https url")
        extra_headers.check(self.headers, self.header_files, self.reserved_headers())

    def reserved_headers(self) -> tuple[str, ...]:
        """In lower case, those that its own protocol sets."""
        return ()

    def endpoint(self, url: str | None = None) -> Endpoint:
        """Reads the files that the settings name, so two endpoints differ if one of those has changed."""
        secret = {name: extra_headers.read(name, path) for name, path in self.header_files.items()}
        tls = TlsFiles.read(self.ca_file, self.client_cert_file, self.client_key_file)
        return Endpoint(url or self.url, tls, self.proxy, tuple((self.headers | secret).items()))
