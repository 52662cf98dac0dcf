"""Calls the control routes of the sandbox that runs in a directory."""

import shlex
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

import msgspec

from ..server import CONTROL_PREFIX, HOST
from .directory import Directory, SandboxError


class Remote:
    def __init__(self, directory: Path | str, timeout: float = 600) -> None:
        self._directory = Directory(Path(directory))
        self._timeout = timeout

    def call(self, route: str, **members: object) -> dict[str, Any]:
        manifest = self._directory.manifest()
        if manifest.port is None:
            raise self._not_running()
        headers = {"authorization": f"Bearer {manifest.token}", "content-type": "application/json"}
        try:
            with closing(HTTPConnection(HOST, manifest.port, timeout=self._timeout)) as connection:
                connection.request("POST", CONTROL_PREFIX + route, msgspec.json.encode(members), headers)
                response = connection.getresponse()
                answer: dict[str, Any] = msgspec.json.decode(response.read(), type=dict)
            if response.status == 200:
                return answer
            message = answer["error"]["message"]
        except TimeoutError:
            raise SandboxError(f"The sandbox in {self._directory.path} does not answer. Restart it.") from None
        except (OSError, HTTPException, msgspec.DecodeError, KeyError, TypeError):
            raise self._not_running() from None
        # After a kill the manifest is stale, and its port may be another sandbox's by now.
        raise self._not_running() if response.status == 401 else SandboxError(message)

    def is_running(self) -> bool:
        try:
            return "tips" in self.call("settings")
        except SandboxError:
            return False

    def _not_running(self) -> SandboxError:
        path = self._directory.path
        return SandboxError(
            f"No sandbox is running in {path}. "
            f"Start one with `consumer sandbox --dir {shlex.quote(str(path))}`, "
            "or name its directory with --dir."
        )
