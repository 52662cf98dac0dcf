"""The extra headers that a gateway may want. No message here quotes a value: it may be a secret."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from consumer.base.secrets import read_secret
from consumer.errors import Misconfigured

SET_BY_US = frozenset({
    "accept", "accept-encoding", "connection", "content-encoding", "content-length", "content-type", "expect",
    "host", "te", "trailer", "transfer-encoding", "upgrade", "user-agent",
})  # fmt: skip
is_name = re.compile(r"[A-Za-z0-9_-]{1,64}").fullmatch
is_value = re.compile(r"[!-~](?:[ -~]*[!-~])?").fullmatch
VALUE = "one line of printable ASCII, with no space at either end"


def check(plain: Mapping[str, str], files: Mapping[str, Path], reserved: Collection[str]) -> None:
    """`reserved`: the lower-case names that this kind of request sets, beside those that every request does."""
    seen: set[str] = set()
    for name in [*plain, *files]:
        if not is_name(name):
            raise ValueError("has a header whose name is not up to 64 letters, digits, '-' or '_'")
        if name.lower() in SET_BY_US or name.lower() in reserved:
            raise ValueError(f"has the header {name}, which the worker sets itself. Remove it")
        if name.lower() in seen:
            raise ValueError(f"has the header {name} twice. Remove one")
        if name in plain and not is_value(plain[name]):
            raise ValueError(f"has a header {name} whose value is not {VALUE}")
        seen.add(name.lower())


def read(name: str, path: Path) -> str:
    if not os.path.lexists(path):  # the secret itself may have been given in place of a path
        raise Misconfigured(
            f"Cannot find the file for the header {name}. Check its path, and its folder's permissions."
        )
    if not is_value(value := read_secret(f"{name} header", path)):
        raise Misconfigured(f"The {name} header file {path} must hold only the value: {VALUE}.")
    return value
