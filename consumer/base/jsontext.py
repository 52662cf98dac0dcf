"""Handles JSON that a fast parser refuses: nested past the recursion limit, or with lone surrogates or huge numbers.

A record may hold any of these. Each function tries the fast parser first, and the fallbacks do not recurse.
"""

import hashlib
import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
REFUSALS = (msgspec.MsgspecError, ValueError, ArithmeticError, RecursionError)

STRING = r'"(?:[^"\\]++|\\.)*+"?'
TOKEN = re.compile(rf'{STRING}|[\[\]{{}}]|[^\s"\[\]{{}},:]+', re.DOTALL)
STRING_OR_BRACKET = re.compile(rf"{STRING}|([\[{{])|([\]}}])".encode(), re.DOTALL)
HEX = "[0-9a-f]{2}"
# This matches every escape in a string. Group 1 is set for a lone surrogate.
ESCAPE = re.compile(rf"\\(?:ud[89ab]{HEX}\\ud[c-f]{HEX}|(ud[89a-f]{HEX})|.)".encode(), re.IGNORECASE)

exact = msgspec.json.Decoder(float_hook=Decimal).decode
canonical = msgspec.json.Encoder(order="sorted", decimal_format="number").encode


def decode(data: bytes | str, shape: type[T], depth: int = 32) -> T:
    """Decodes JSON into a shape that reads nothing below `depth`.

    A lone surrogate becomes U+FFFD, except in a `Raw`, which stays as it was sent.
    """
    try:
        return msgspec.json.decode(data, type=shape)
    except REFUSALS:
        sent = data.encode() if isinstance(data, str) else data
    buffer = bytearray(ESCAPE.sub(lambda escape: rb"\ufffd" if escape[1] else escape[0], sent))
    blank_below(buffer, depth)
    value = msgspec.json.decode(buffer, type=shape)
    buffer[:] = sent  # Each `Raw` is a view of the buffer, so this gives it the original bytes back.
    return value


def blank_below(buffer: bytearray, depth: int) -> None:
    """Overwrites with spaces what is inside the arrays and objects that lie deeper."""
    level = start = 0
    for token in STRING_OR_BRACKET.finditer(bytes(buffer)):
        if token[1] and (level := level + 1) == depth + 1:
            start = token.end()
        elif token[2] and (level := level - 1) == depth:
            buffer[start : token.start()] = b" " * (token.start() - start)


def parse(text: str) -> Any:
    """Parses JSON as `json.loads` does, but at any depth. An integer too long for `int` becomes a `Decimal`."""

    def scalar(token: str) -> Any:
        try:
            return json.loads(token)
        except ValueError:
            return Decimal(token)

    try:
        return msgspec.json.decode(text)
    except REFUSALS:
        return fold(text, scalar, lambda container: container)


def equal(ours: str, theirs: str) -> bool:
    """Returns whether two JSON texts have the same value, whatever their order of keys, spacing and escapes."""
    try:
        return canonical(exact(ours)) == canonical(exact(theirs))
    except REFUSALS:
        return digest(ours) == digest(theirs)


def digest(text: str) -> str:
    """Returns a hash of a JSON text that ignores its order of keys, spacing and escapes."""

    def hashed(container: object) -> str:
        return "#" + hashlib.sha256(json.dumps(container, sort_keys=True).encode()).hexdigest()

    return fold(text, lambda token: json.dumps(json.loads(token)) if token[0] == '"' else token, hashed)


def fold(text: str, scalar: Callable[[str], T], container: Callable[[Any], T]) -> T:
    """Builds a result from the inside out. `container` gets a list or a dict of the results within it."""
    open_items: list[list[T]] = [[]]
    for token in TOKEN.findall(text):
        if token in ("[", "{"):
            open_items.append([])
        elif token in ("]", "}"):
            items = open_items.pop()
            open_items[-1].append(container(items if token == "]" else dict(zip(items[::2], items[1::2], strict=True))))
        else:
            open_items[-1].append(scalar(token))
    return open_items[0][0]
