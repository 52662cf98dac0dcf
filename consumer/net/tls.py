"""The files behind a TLS connection: whom we trust, and the certificate that we present."""

import hashlib
import ssl
from pathlib import Path
from typing import NamedTuple

from consumer.base.secrets import read_text
from consumer.errors import Misconfigured

PEM_BYTES_MAX = 8 * 2**20


class TlsFiles(NamedTuple):
    ca_file: Path | None = None
    client_cert_file: Path | None = None
    client_key_file: Path | None = None
    digest: str = ""  # of their contents, so that a renewed file gets new connections

    @classmethod
    def read(cls, *paths: Path | None) -> "TlsFiles":
        named = dict(zip(cls._fields, paths, strict=False))
        texts = [read_text(path, f"PEM {setting}", PEM_BYTES_MAX) for setting, path in named.items() if path]
        return cls(**named, digest=hashlib.sha256(repr(texts).encode()).hexdigest())

    def trusting(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise Misconfigured(
                f"Cannot use ca_file {self.ca_file}: {error}. Name a file of PEM certificates."
            ) from None

    def present(self, context: ssl.SSLContext) -> None:
        try:
            if self.client_cert_file:  # with no password given, OpenSSL would ask the terminal for one
                context.load_cert_chain(self.client_cert_file, self.client_key_file, password="")
        except OSError:
            raise Misconfigured(
                f"Cannot use client_cert_file {self.client_cert_file} with the key in "
                f"{self.client_key_file or 'the same file'}. Both must be PEM, the key must be the certificate's own, "
                "and it must have no passphrase."
            ) from None
