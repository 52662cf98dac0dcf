"""A group's member: the scope that it follows, and the name that it gets."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

MEMBERS_MAX = 2000  # of one group
NAME_CHARACTERS_MAX = 120  # leaves room in a consumer id for the count of returns
DIGEST_CHARACTERS = 12
PLAIN = re.compile(r"[A-Za-z0-9_]+(-[A-Za-z0-9_]+)*")

ScopeFields = Mapping[str, str | None]


class Member(NamedTuple):
    name: str
    scope: ScopeFields
    dropped: bool = False
    returns: int = 0  # how often it was asked for again after a drop

    @property
    def group(self) -> str:
        return self.name.partition(".")[0]


def as_text(scope: ScopeFields) -> str:
    return json.dumps(scope, sort_keys=True)


def name_for(group: str, scope: ScopeFields, ids: Sequence[str], *, private: bool, digest: bool = False) -> str:
    """The ids as they are, if that is unambiguous. Any other name ends in `--` and a digest, which no plain id has."""
    plain = ".".join([group, *ids])
    if not (digest or private) and len(plain) <= NAME_CHARACTERS_MAX and all(map(PLAIN.fullmatch, ids)):
        return plain
    ending = ".private" * private + "--" + hashlib.sha256(as_text(scope).encode()).hexdigest()[:DIGEST_CHARACTERS]
    share = (NAME_CHARACTERS_MAX - len(group) - len(ending)) // len(ids) - 1
    return ".".join([group, *(readable(it)[:share] for it in ids)]) + ending


def readable(text: str) -> str:
    unaccented = "".join(it for it in unicodedata.normalize("NFKD", text) if not unicodedata.combining(it))
    return "-".join(re.findall("[A-Za-z0-9_]+", unaccented)) or "_"
