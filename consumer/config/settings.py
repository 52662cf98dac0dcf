"""Defines the settings, with their defaults and limits. The settings of one source are in that source's folder."""

import hashlib
import json
import os
import re
import unicodedata
from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from consumer import registry
from consumer.base import selection
from consumer.base.files import is_postgres, mistake_in, read_secret
from consumer.config import values
from consumer.errors import Misconfigured
from consumer.model import Indexing
from consumer.net import Endpoint, TlsFiles
from consumer.text import listed

RESERVED_HEADERS = frozenset({
    "accept", "accept-encoding", "connection", "content-encoding", "content-length", "content-type", "expect",
    "host", "te", "trailer", "transfer-encoding", "upgrade", "user-agent",
})  # fmt: skip
is_header_name = re.compile(r"[A-Za-z0-9_-]{1,64}").fullmatch
is_header_value = re.compile(r"[!-~](?:[ -~]*[!-~])?").fullmatch
HEADER_VALUE_RULE = "one line of printable ASCII, with no space at either end"


def check_headers(plain: Mapping[str, str], files: Mapping[str, Path], reserved: Collection[str]) -> None:
    """Raises unless the extra headers are valid and distinct.

    `reserved` has the lower-case names that this kind of request sets, besides those that every request sets.
    """
    seen: set[str] = set()
    for name in [*plain, *files]:
        if not is_header_name(name):
            raise ValueError("has a header whose name is not up to 64 letters, digits, '-' or '_'")
        if name.lower() in RESERVED_HEADERS or name.lower() in reserved:
            raise ValueError(f"has the header {name}, which the worker sets itself. Remove it")
        if name.lower() in seen:
            raise ValueError(f"has the header {name} twice. Remove one")
        if name in plain and not is_header_value(plain[name]):
            raise ValueError(f"has a header {name} whose value is not {HEADER_VALUE_RULE}")
        seen.add(name.lower())


def read_header(name: str, path: Path) -> str:
    """Returns the secret value of a header from its file."""
    if not os.path.lexists(path):  # The path is not quoted, since the secret may have been given in its place.
        raise Misconfigured(
            f"Cannot find the file for the header {name}. Check its path, and its folder's permissions."
        )
    if not is_header_value(value := read_secret(f"{name} header", path)):
        raise Misconfigured(f"The {name} header file {path} must hold only the value: {HEADER_VALUE_RULE}.")
    return value


class Section(BaseModel):
    """A table of the config. It refuses unknown settings."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Remote(Section):
    """The settings for connecting to a source's server or to a webhook."""

    url: str = Field(repr=False)
    allow_plain_http: bool = Field(False, description="Allows `http://` to hosts other than loopback.")
    ca_file: values.File | None = Field(
        None, description="PEM certificates to trust in place of the public authorities."
    )
    client_cert_file: values.File | None = Field(None, description="A PEM certificate to present.")
    client_key_file: values.File | None = Field(None, description="Its key, with no passphrase.")
    headers: dict[str, str] = Field({}, repr=False, description="A table of extra headers.")
    header_files: dict[str, values.File] = Field(
        {}, description="A table of secret headers, each naming the file that holds its value."
    )
    proxy: values.Url | None = Field(
        None, repr=False, description="An HTTP proxy's URL. Variables such as `HTTP_PROXY` are never read."
    )
    timeout_seconds: float = Field(30, gt=0, le=50, description="The deadline for a whole request.")

    @model_validator(mode="after")
    def require_encryption(self) -> Self:
        local = values.is_loopback(self.url) and (self.proxy is None or values.is_loopback(self.proxy))
        if self.url.startswith("http:") and not local and not self.allow_plain_http:
            raise ValueError("uses plain http off loopback. Use https, or set allow_plain_http = true")
        return self

    @model_validator(mode="after")
    def check_certificate_and_headers(self) -> Self:
        if self.client_key_file and not self.client_cert_file:
            raise ValueError("has a client key and no certificate. Add client_cert_file")
        if self.client_cert_file and not self.url.startswith("https:"):
            raise ValueError("has a client certificate, which needs an https url")
        check_headers(self.headers, self.header_files, self.reserved_headers())
        return self

    def reserved_headers(self) -> tuple[str, ...]:
        """Returns the lower-case names of the headers that this protocol sets itself."""
        return ()

    def endpoint(self, url: str | None = None) -> Endpoint:
        """Returns the endpoint to connect to. It reads the named files, so the result changes when one of them does."""
        secret = {name: read_header(name, path) for name, path in self.header_files.items()}
        tls = TlsFiles.read(self.ca_file, self.client_cert_file, self.client_key_file)
        return Endpoint(url or self.url, tls, self.proxy, tuple((self.headers | secret).items()))


ENVELOPE_BYTES_MAX = 352  # The size of a message without its records, for the longest name of a stream.
MessageType = Literal["records.changed", "stream.halted", "stream.resumed", "stream.reconciled"]


class WebhookSettings(Remote):
    url: values.Url = Field(
        repr=False, description="The receiver. Any `user:password@` is sent as Basic authentication."
    )
    secret_file: values.File = Field(description="A file with one `whsec_` secret, or two during a rotation.")
    streams: tuple[str, ...] | None = Field(
        None, description="A list of names and globs. A private stream needs its exact name."
    )
    types: tuple[MessageType, ...] | None = Field(
        None, description="The message types to send. By default, all are sent."
    )
    start: Literal["beginning", "now"] = Field(
        "beginning", description='With `"now"`, a new webhook gets only later changes.'
    )
    message_bytes_max: int = Field(
        256 * 1024, ge=1024, le=16 * 2**20, description="The largest body. A larger record is sent alone."
    )

    @property
    def bytes_max(self) -> int:
        """Returns how many bytes of a message are left for its records."""
        return self.message_bytes_max - ENVELOPE_BYTES_MAX

    def takes(self, message_type: str) -> bool:
        return self.types is None or message_type in self.types

    def reserved_headers(self) -> tuple[str, ...]:
        login = ["authorization"] if "@" in urlsplit(self.url).netloc else []
        return ("webhook-id", "webhook-timestamp", "webhook-signature", *login)


class SinkSettings(Section):
    """The settings of a sink, which is either Redis (`url` or `url_file`) or a user's own class (`sink`)."""

    url: str | None = Field(
        None, repr=False, description="Redis, as `redis://user:password@host:6379/0`, or `rediss://` for TLS."
    )
    url_file: values.File | None = Field(None, description="A file that holds that URL.")
    prefix: values.Identifier = Field("memory", description="The start of each Redis key.")
    ca_file: values.File | None = Field(None, description="PEM certificates to trust besides the system's.")
    client_cert_file: values.File | None = Field(None, description="A PEM certificate to present to Redis.")
    client_key_file: values.File | None = Field(None, description="Its key, with no passphrase.")
    sink: Annotated[str, AfterValidator(values.matching(r"\w+(\.\w+)*:\w+", 'of the form "module:Class"'))] | None = (
        Field(None, description='Your own sink, as `"module:Name"`.')
    )
    options: dict[str, Any] = Field({}, repr=False, description="Its keyword arguments.")
    streams: tuple[str, ...] | None = Field(None, description="The streams to send, as for a webhook.")
    bytes_max: int = Field(
        256 * 1024,
        alias="batch_bytes_max",
        ge=1024,
        le=16 * 2**20,
        description="The largest write. A larger record is sent alone.",
    )
    timeout_seconds: float = Field(30, gt=0, le=600, description="The deadline for one call.")

    @model_validator(mode="after")
    def check_kind(self) -> Self:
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
        """Returns the endpoint to connect to, after reading the named files. The URL of a user's own sink is empty."""
        return Endpoint(self._checked_url(), TlsFiles.read(self.ca_file, self.client_cert_file, self.client_key_file))

    def keyspace(self) -> tuple[object, ...] | None:
        """Returns a value that is equal for two sinks that would write a stream to the same keys of one Redis."""
        if self.sink:
            return None
        try:
            parts = urlsplit(self._checked_url())
        except Misconfigured:  # Most commands need no sink, and those that do will report this.
            return self.url_file, self.prefix
        return parts.hostname, parts.port or 6379, int(parts.path[1:] or 0), self.prefix

    def _checked_url(self) -> str:
        url = read_secret("sink's URL", self.url_file) if self.url_file else self.url or ""
        if self.url_file and (mistake := self._mistake_in(url)):
            raise Misconfigured(f"The URL in {self.url_file} {mistake}.")
        return url

    def _mistake_in(self, url: str) -> str | None:
        """Returns what is wrong with a Redis URL, or None if it is valid."""
        if not (re.fullmatch(r"rediss?://[^/?#\s]+(/\d{0,5})?", url) and values.names_a_server(url)):
            return "must be like redis://user:password@host:6379/0, or rediss:// for TLS. Percent-encode the password"
        if (self.ca_file or self.client_cert_file or self.client_key_file) and not url.startswith("rediss:"):
            return "must start with rediss://, since the sink has certificates"
        return None


class DestinationSettings(Section):
    url: Annotated[str | None, BeforeValidator(lambda it: str(it) if isinstance(it, Path) else it)] = Field(
        None,
        repr=False,
        min_length=1,
        description="A SQLite path, a `postgresql://` URL, or libpq's `host=db dbname=shop`.",
    )
    url_file: values.File | None = Field(None, description="A file that holds the URL, to use in place of `url`.")
    schema_name: str | None = Field(
        None, alias="schema", pattern=r"^[a-z_][a-z0-9_]{0,62}$", description="The PostgreSQL schema."
    )
    erase_hours: float = Field(
        24, gt=0, le=24 * 366, description="Deleted text leaves SQLite's files within this time."
    )

    @model_validator(mode="after")
    def require_one_url(self) -> Self:
        if (self.url is None) == (self.url_file is None):
            raise ValueError("needs exactly one of url and url_file")
        return self


class Ops(Section):
    listen: values.Address = Field("127.0.0.1:9464", description="The address of the metrics, probes and status page.")
    stuck_seconds: float = Field(
        60, ge=1, description="`/livez` fails once a handler, a write or the event loop has been stuck this long."
    )


class Receiver(Section):
    listen: values.Address = Field(description="The address that takes SteamCall's webhooks.")


MEMBERS_MAX = 2000  # The most members of one group.
NAME_CHARACTERS_MAX = 120  # This leaves room in a consumer id for the member's `returns`.
DIGEST_CHARACTERS = 12
PLAIN_ID = re.compile(r"[A-Za-z0-9_]+(-[A-Za-z0-9_]+)*")

ScopeFields = Mapping[str, str | None]


class Member(NamedTuple):
    """A stream that a group has made for one scope."""

    name: str
    scope: ScopeFields
    dropped: bool = False
    returns: int = 0  # How often it has been followed again after a drop.

    @property
    def group(self) -> str:
        return self.name.partition(".")[0]


def scope_as_text(scope: ScopeFields) -> str:
    """Returns a scope as JSON that is the same for equal scopes."""
    return json.dumps(scope, sort_keys=True)


def name_for(group: str, scope: ScopeFields, ids: Sequence[str], *, private: bool, digest: bool = False) -> str:
    """Returns a member's name: the group's name and the scope's ids, joined with dots.

    If that would be ambiguous or too long, or the scope is private, the name ends in `--` and a digest of the scope. No
    plain id contains `--`, so the two kinds of name cannot collide.
    """
    plain = ".".join([group, *ids])
    if not (digest or private) and len(plain) <= NAME_CHARACTERS_MAX and all(map(PLAIN_ID.fullmatch, ids)):
        return plain
    ending = ".private" * private + "--" + hashlib.sha256(scope_as_text(scope).encode()).hexdigest()[:DIGEST_CHARACTERS]
    share = (NAME_CHARACTERS_MAX - len(group) - len(ending)) // len(ids) - 1
    return ".".join([group, *(simplified(it)[:share] for it in ids)]) + ending


def simplified(text: str) -> str:
    """Returns the text without accents, and with `-` for the characters that a name cannot hold."""
    unaccented = "".join(it for it in unicodedata.normalize("NFKD", text) if not unicodedata.combining(it))
    return "-".join(re.findall("[A-Za-z0-9_]+", unaccented)) or "_"


class BaseStream(Remote):
    """The settings that every stream has. Each source's folder has a subclass."""

    source: str = Field(description='Either `"qilbeedb"` or `"steamcall"`.')
    url: values.BaseUrl = Field(description="The server's address.")
    api_key_file: values.File | None = Field(
        None, description="A file that holds the key. You can replace it without a restart."
    )
    api_key_env: values.Variable
    handler: values.HandlerName | None = Field(None, description='A handler, as `"module:function"`.')
    poll_seconds: float = Field(1, ge=0.02, le=3600, description="The wait between polls of an idle stream.")

    @classmethod
    def implied(cls, name: str) -> dict[str, Any]:
        """Returns the defaults that follow from a stream's name."""
        return {}

    @classmethod
    def group_class(cls) -> "type[BaseGroup] | None":
        """Returns the settings class for this source's groups, or None if its scopes cannot be listed."""
        return None

    @classmethod
    def from_options(cls, table: dict[str, Any]) -> Self:
        """Validates the settings that `init` was given, and describes a mistake in terms of its options."""
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            mistake = error.errors()[0]
        said = mistake["msg"].removeprefix("Value error, ").replace("set allow_plain_http = true", "--allow-plain-http")
        raise Misconfigured(f"The {'.'.join(map(str, mistake['loc'])) or 'URL'} {said}. Nothing was written.")

    @property
    def binding(self) -> dict[str, str | None]:
        """Returns the settings that decide which records a mirror holds."""
        return {"source": self.source}

    @property
    def private(self) -> bool:
        return False

    @property
    def indexing(self) -> Indexing:
        return "words"

    @property
    def needs_receiver(self) -> bool:
        return False

    @property
    def tenant(self) -> str | None:
        return None

    @property
    def subject(self) -> str | None:
        return None

    @property
    def place(self) -> object:
        """Returns a value that is equal for two streams that would mirror the same records."""
        return None

    def place_of(self, scope: ScopeFields, owner: str | None = None) -> object:
        """Returns the `place` that a stream with these settings would have in that scope.

        A private scope belongs to `owner`, or to our own subject if that is None.
        """
        return None


class BaseGroup(BaseStream):
    """The settings of a group, which becomes one stream for each scope that it matches."""

    @abstractmethod
    def matches(self, scope: ScopeFields) -> bool: ...

    @abstractmethod
    def member_name(self, group: str, scope: ScopeFields, *, digest: bool = False) -> str:
        """Returns the name of a scope's member. With `digest`, it is the name to use if the usual one is taken."""

    @abstractmethod
    def stream(self, member: Member) -> BaseStream: ...


def validate_for_source(
    table: Any, as_declared: ValidatorFunctionWrapHandler, info: ValidationInfo, *, group: bool = False
) -> Any:
    """Reads a stream's or a group's table with the settings class of the source that it names."""
    if not isinstance(table, dict):
        return as_declared(table)
    if str(table.get("source")) not in registry.NAMES:
        raise PydanticCustomError("unknown_source", "names no source")
    stream = registry.descriptor(table["source"]).settings()
    if (kind := stream.group_class() if group else stream) is None:
        raise ValueError(f"{table['source']} has no scopes to make a group of. Move it to [streams]")
    return kind.model_validate(table, context=info.context)


class Config(BaseModel, extra="forbid"):
    """The whole config. It is validated with the config's folder as the context, since relative paths start there."""

    destination: DestinationSettings
    ops: Ops = Field(default_factory=Ops)
    receiver: Receiver | None = None
    defaults: dict[str, dict[str, Any]] = {}
    streams: dict[values.Name, Annotated[BaseStream, WrapValidator(validate_for_source)]] = {}
    groups: dict[values.GroupName, Annotated[BaseGroup, WrapValidator(partial(validate_for_source, group=True))]] = {}
    webhooks: dict[values.Name, WebhookSettings] = {}
    sinks: dict[values.Name, SinkSettings] = {}
    _folder: Path = Path()
    _members: dict[str, Member] = {}
    _handlers: dict[str, Any] = {}

    @model_validator(mode="after")
    def check_consistency(self, info: ValidationInfo) -> Self:
        self._folder = Path(info.context or ".")
        bound: dict[str, str] = {}
        for name, stream in self.streams.items():
            if (twin := bound.setdefault(repr(stream.binding), name)) != name:
                raise ValueError(f"streams {twin} and {name} have the same binding. Remove one of them")
            if stream.needs_receiver and not self.receiver:
                raise ValueError(f"streams.{name} has webhook_keys_file, so it needs a [receiver] section")
        if both := self.webhooks.keys() & self.sinks.keys():
            raise ValueError(f"{min(both)} names both a webhook and a sink. Rename one of them")
        for name, target in self.targets.items():
            if unknown := [
                it for it in target.streams or () if not selection.could_match(it, self.streams, self.groups)
            ]:
                raise ValueError(f"{self.kind_of(name)}s.{name}.streams names {min(unknown)!r}, which is no stream")
        keyspaces = {name: keyspace for name, sink in self.sinks.items() if (keyspace := sink.keyspace())}
        for name in self.streams:  # A group's members are not known yet. Redis itself refuses their second sink.
            for one, other in combinations([it for it in self.targets_of(name) if it in keyspaces], 2):
                if keyspaces[one] == keyspaces[other]:
                    raise ValueError(
                        f"sinks {one} and {other} would both write {name} to the same keys of one Redis. "
                        "Remove one of them, or give it another prefix or other streams"
                    )
        return self

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def members(self) -> Mapping[str, Member]:
        """Returns those of `streams` that come from a group."""
        return self._members

    @property
    def handlers(self) -> dict[str, Any]:
        """Returns the handlers that were passed to `Worker`, by glob. They override a stream's `handler`."""
        return self._handlers

    def with_members(self, recorded: Iterable[Member], *, dropped: bool = False) -> Self:
        """Returns a copy that also has a stream for each recorded member.

        A member is left out if its group no longer matches it, or if `[streams]` has its name or its scope. A dropped
        member is included only with `dropped`.
        """
        known = self._members
        streams = {name: it for name, it in self.streams.items() if name not in known}
        places, members = {it.place for it in streams.values()}, {}
        for member in recorded:
            group = self.groups.get(member.group)
            wanted = member.name not in streams and (dropped or not member.dropped)
            if group and wanted and group.matches(member.scope) and group.place_of(member.scope) not in places:
                members[member.name] = member
                streams[member.name] = (
                    self.streams[member.name] if known.get(member.name) == member else group.stream(member)
                )
        copy = self.model_copy(update={"streams": streams})
        copy._members = members
        return copy

    def destination_url(self) -> str:
        """Returns a PostgreSQL URL, which may hold a password, or the path of a SQLite file."""
        url = self.destination.url or read_secret("destination URL", self.destination.url_file)
        if mistake := mistake_in(url):
            raise Misconfigured(mistake)
        return url if is_postgres(url) else str(self.folder / Path(url).expanduser())

    @property
    def targets(self) -> dict[str, WebhookSettings | SinkSettings]:
        return {**self.webhooks, **self.sinks}

    def kind_of(self, target: str) -> str:
        return "sink" if target in self.sinks else "webhook"

    def targets_of(self, name: str) -> dict[str, WebhookSettings | SinkSettings]:
        """Returns the webhooks and sinks that take a stream. A private stream goes only to those that name it."""
        private = self.stream(name).private
        return {key: it for key, it in self.targets.items() if selection.admits(it.streams, name, private=private)}

    def idle_patterns(self) -> list[str]:
        """Returns a warning for each entry of a target's `streams` that selects none of this config's streams.

        An entry that may be meant for a group is not judged until that group has a member.
        """
        empty_groups = self.groups.keys() - {it.group for it in self._members.values()}
        return [
            f"{self.kind_of(name)}s.{name}.streams has {pattern or []!r}, which selects no stream. "
            f"A private stream is selected only by its exact name. The streams are: {listed(self.streams, 5)}."
            for name, target in self.targets.items()
            for pattern in ([""] if target.streams == () else target.streams or ())
            if not selection.could_match(pattern, (), empty_groups)
            and not any(selection.admits([pattern], key, private=it.private) for key, it in self.streams.items())
        ]

    def stream(self, name: str) -> BaseStream:
        if name not in self.streams:
            raise Misconfigured(f"There is no stream {name!r}. The config has: {listed(self.streams)}.")
        return self.streams[name]
