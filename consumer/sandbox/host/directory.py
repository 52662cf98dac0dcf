"""The sandbox's directory. A file is replaced only while it is exactly as a sandbox left it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

import msgspec

CONFIG = "config.toml"
MANIFEST = ".sandbox.json"


class SandboxError(Exception):
    """Its text gives the cause and the next step."""


class Manifest(msgspec.Struct):
    digests: dict[str, str] = msgspec.field(default_factory=dict)  # of the files that we wrote, by name
    port: int | None = None  # of the control routes, while a sandbox runs
    token: str = ""


class Directory:
    def __init__(self, path: Path) -> None:
        self.path = path

    def manifest(self) -> Manifest:
        try:
            return msgspec.json.decode((self.path / MANIFEST).read_bytes(), type=Manifest)
        except (OSError, msgspec.DecodeError):
            return Manifest()

    def writable(self, files: dict[str, str]) -> dict[str, str]:
        """The files to write: all of them, less a config of ours that has been edited since."""
        digests = self.manifest().digests
        with self._explaining():
            self.path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()
            changed = [
                name
                for name, text in files.items()
                if (self.path / name).exists()
                and digest((self.path / name).read_bytes()) not in (digests.get(name), digest(text.encode()))
            ]
        for name in changed:
            if name != CONFIG or name not in digests:
                raise SandboxError(
                    f"{self.path / name} was not written by the sandbox, which will not overwrite it. "
                    "Move it away, or choose another directory with --dir."
                )
        return {name: text for name, text in files.items() if name not in changed}

    def publish(self, files: dict[str, str], port: int, token: str) -> None:
        """The files come last and in order, so a script can wait for the last of them."""
        digests = self.manifest().digests | {name: digest(text.encode()) for name, text in files.items()}
        self._write(MANIFEST, msgspec.json.encode(Manifest(digests, port, token)))
        for name, text in files.items():
            self._write(name, text.encode())

    def withdraw(self) -> None:
        if (self.path / MANIFEST).exists():
            self._write(MANIFEST, msgspec.json.encode(Manifest(self.manifest().digests)))

    def _write(self, name: str, content: bytes) -> None:
        with self._explaining():
            # A temporary file has mode 600 from its first moment.
            with tempfile.NamedTemporaryFile(dir=self.path, delete=False) as file:
                file.write(content)
            os.replace(file.name, self.path / name)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
            raise SandboxError(f"Cannot write to {self.path}: {cause}. Choose another directory with --dir.") from None


def digest(content: bytes) -> str:
    return sha256(content).hexdigest()
