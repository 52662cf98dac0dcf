"""Defines and checks the types of the settings' values. No message quotes a value, since it may be a secret."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from consumer import net
from consumer.text import UNPRINTABLE


def beside_config(path: Path, info: ValidationInfo) -> Path:
    """Expands `~`, and resolves a relative path from the config's folder, which is the validation's context."""
    if UNPRINTABLE.search(str(path)):
        raise ValueError("must not hold control characters; write a path with backslashes in 'single quotes'")
    try:
        return Path(info.context or ".") / path.expanduser()
    except RuntimeError:
        raise ValueError("starts with a home folder that does not exist") from None


def identifier(bytes_max: int) -> Callable[[str], str]:
    """Returns a validator for printable text of at most this many bytes."""

    def check(value: str) -> str:
        if not value.strip() or UNPRINTABLE.search(value) or len(value.encode()) > bytes_max:
            raise ValueError(f"must not be blank, hold control characters or be over {bytes_max:,} bytes")
        return value

    return check


def globs(value: Any) -> Any:
    """Checks that the value is a glob or a list of globs."""
    each = value if isinstance(value, list) else [value]
    if not each or not all(isinstance(it, str) for it in each):
        raise ValueError('must be a glob or a list of globs, such as "clerk-*"')
    for glob in filter(None, each):
        identifier(1024)(glob)
    return value


def matching(pattern: str, wanted: str) -> Callable[[str], str]:
    """Returns a validator for text that matches the pattern. `wanted` describes such text in the error."""

    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"must be {wanted}")
        return value

    return check


def names_a_server(url: str) -> bool:
    """Returns whether a URL has a host name and a port that a connection could use."""
    try:
        parts = urlsplit(url)
        return parts.port != 0 and bool((parts.hostname or "").encode("idna"))
    except ValueError:
        return False


def http_url(value: str) -> str:
    """Checks an HTTP URL, and returns it with its scheme in lower case."""
    parts = re.fullmatch(r"(?ai)(https?)(://[!-~]+)", value.strip())
    if not (parts and names_a_server(parts[0])):
        raise ValueError("must be an http:// or https:// URL in ASCII, such as https://host:7474")
    return parts[1].lower() + parts[2]


def base_url(value: str) -> str:
    """Checks that a server's URL holds no login or query, and removes any slash at its end."""
    if re.search("[@?#]", value):
        raise ValueError("must not hold a user, a password or a query; the key goes in api_key_file")
    return value.rstrip("/")


def is_loopback(url: str) -> bool:
    return net.is_loopback(urlsplit(url).hostname or "")


def address(value: str) -> str:
    net.host_and_port(value)
    return value.strip()


File = Annotated[Path, AfterValidator(beside_config)]
Identifier = Annotated[str, AfterValidator(identifier(256))]
Globs = Annotated[str | tuple[str, ...], BeforeValidator(globs)]
Url = Annotated[str, AfterValidator(http_url)]
BaseUrl = Annotated[Url, AfterValidator(base_url)]
Address = Annotated[str, AfterValidator(address)]
Name = Annotated[
    str,
    AfterValidator(matching(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}", "up to 128 letters, digits, '-', '_' or '.'")),
]
GroupName = Annotated[
    str,
    AfterValidator(matching(r"[A-Za-z0-9][A-Za-z0-9_-]{0,47}", "up to 48 letters, digits, '-' or '_', but no '.'")),
]
Variable = Annotated[
    str, AfterValidator(matching(r"[A-Z_][A-Z0-9_]{0,63}", "the upper-case name of a variable, not the key"))
]
HandlerName = Annotated[str, AfterValidator(matching(r"\w+(\.\w+)*:\w+", 'of the form "module:function"'))]
