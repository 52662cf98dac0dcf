"""The settings, with their defaults and limits. Those of one source are in its folder."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from consumer.base.location import is_postgres, mistake_in
from consumer.base.secrets import read_secret
from consumer.base.text import listed
from consumer.config import globs, values
from consumer.config import headers as extra_headers
from consumer.config.members import Member, ScopeFields
from consumer.errors import Misconfigured
from consumer.net.network import Endpoint
from consumer.net.tls import TlsFiles
from consumer.sources import registry

ENVELOPE_BYTES_MAX = 352  # of a message, with the longest name of a stream
MessageType = Literal["records.changed", "stream.halted", "stream.resumed", "stream.reconciled"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class DestinationSettings(Section):
    url: str | None = Field(None, repr=False, min_length=1)
    url_file: values.File | None = None
    schema_name: str | None = Field(None, alias="schema", pattern=r"^[a-z_][a-z0-9_]{0,62}$")

    @model_validator(mode="after")
    def one_url(self) -> Self:
        if (self.url is None) == (self.url_file is None):
            raise ValueError("needs exactly one of url and url_file")
        return self


class Ops(Section):
    listen: values.Address = "127.0.0.1:9464"
    stuck_seconds: float = Field(60, ge=1)


class Receiver(Section):
    listen: values.Address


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


class BaseStream(Remote):
    """What every stream has. Each source's folder has a subclass."""

    source: str
    url: values.BaseUrl
    api_key_file: values.File | None = None
    api_key_env: values.Variable
    handler: values.HandlerName | None = None
    poll_seconds: float = Field(1, ge=0.02, le=3600)

    @classmethod
    def implied(cls, name: str) -> dict[str, Any]:
        """The defaults that follow from a stream's name."""
        return {}

    @classmethod
    def group_class(cls) -> "type[BaseGroup] | None":
        """For a source whose scopes can be listed."""
        return None

    @classmethod
    def from_options(cls, table: dict[str, Any]) -> Self:
        """For `init`, whose mistakes are in its options and not in a file."""
        try:
            return cls.model_validate(table)
        except ValidationError as error:
            mistake = error.errors()[0]
        said = mistake["msg"].removeprefix("Value error, ").replace("set allow_plain_http = true", "--allow-plain-http")
        raise Misconfigured(f"The {'.'.join(map(str, mistake['loc'])) or 'URL'} {said}. Nothing was written.")

    @property
    def binding(self) -> dict[str, str | None]:
        """The settings that say which records a mirror holds."""
        return {"source": self.source}

    @property
    def private(self) -> bool:
        return False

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
        """Equal for two streams that would mirror the same records."""
        return None

    def place_of(self, scope: ScopeFields, owner: str | None = None) -> object:
        """The `place` of a stream with these settings and that scope, which is private to `owner` or else to us."""
        return None


class BaseGroup(BaseStream):
    """Stands for one stream for each scope that it matches."""

    @abstractmethod
    def matches(self, scope: ScopeFields) -> bool: ...

    @abstractmethod
    def member_name(self, group: str, scope: ScopeFields, *, digest: bool = False) -> str:
        """With `digest`, the name to use if the usual one is taken."""

    @abstractmethod
    def stream(self, member: Member) -> BaseStream: ...


def of_its_source(table: Any, *, group: bool = False) -> Any:
    """Reads a stream's or a group's table with the settings class of the source that it names."""
    if not isinstance(table, dict):
        return table
    if str(table.get("source")) not in registry.NAMES:
        raise PydanticCustomError("unknown_source", "names no source")
    stream = registry.descriptor(table["source"]).settings()
    if (kind := stream.group_class() if group else stream) is None:
        raise ValueError(f"{table['source']} has no scopes to make a group of. Move it to [streams]")
    return kind.model_validate(table)


class WebhookSettings(Remote):
    url: values.Url = Field(repr=False)
    secret_file: values.File
    streams: tuple[str, ...] | None = None
    types: tuple[MessageType, ...] | None = None
    start: Literal["beginning", "now"] = "beginning"
    message_bytes_max: int = Field(256 * 1024, ge=1024, le=16 * 2**20)

    @property
    def bytes_max(self) -> int:
        """Of the records in a message."""
        return self.message_bytes_max - ENVELOPE_BYTES_MAX

    def takes(self, message_type: str) -> bool:
        return self.types is None or message_type in self.types

    def reserved_headers(self) -> tuple[str, ...]:
        login = ["authorization"] if "@" in urlsplit(self.url).netloc else []
        return ("webhook-id", "webhook-timestamp", "webhook-signature", *login)


class Config(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="CONSUMER_", env_nested_delimiter="__", extra="forbid")

    destination: DestinationSettings
    ops: Ops = Field(default_factory=Ops)
    receiver: Receiver | None = None
    defaults: dict[str, dict[str, Any]] = {}
    streams: dict[values.Name, Annotated[BaseStream, BeforeValidator(of_its_source)]] = {}
    groups: dict[values.GroupName, Annotated[BaseGroup, BeforeValidator(partial(of_its_source, group=True))]] = {}
    webhooks: dict[values.Name, WebhookSettings] = {}
    _folder: Path = Path()
    _members: dict[str, Member] = {}

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return (init_settings,)  # `loading` has merged the environment in, under the file's own names

    @model_validator(mode="after")
    def consistent(self) -> Self:
        self._folder = values.folder.get()
        bound: dict[str, str] = {}
        for name, stream in self.streams.items():
            if (twin := bound.setdefault(repr(stream.binding), name)) != name:
                raise ValueError(f"streams {twin} and {name} have the same binding. Remove one of them")
            if stream.needs_receiver and not self.receiver:
                raise ValueError(f"streams.{name} has webhook_keys_file, so it needs a [receiver] section")
        for name, webhook in self.webhooks.items():
            if unknown := [it for it in webhook.streams or () if not globs.could_match(it, self.streams, self.groups)]:
                raise ValueError(f"webhooks.{name}.streams names {min(unknown)!r}, which is no stream")
        return self

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def members(self) -> Mapping[str, Member]:
        """Those of `streams` that come from a group."""
        return self._members

    def with_members(self, recorded: Iterable[Member], *, dropped: bool = False) -> Self:
        """A copy whose streams include each member that its group still matches, unless `[streams]` has its scope."""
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
        """A PostgreSQL URL, which may hold a password, or the path of a SQLite file."""
        url = self.destination.url or read_secret("destination URL", self.destination.url_file)
        if mistake := mistake_in(url):
            raise Misconfigured(mistake)
        return url if is_postgres(url) else str(self.folder / Path(url).expanduser())

    def webhooks_of(self, name: str) -> dict[str, WebhookSettings]:
        """A stream with a private scope reaches only the webhooks that name it."""
        private = self.stream(name).private
        return {hook: it for hook, it in self.webhooks.items() if globs.admits(it.streams, name, private=private)}

    def stream(self, name: str) -> BaseStream:
        if name not in self.streams:
            raise Misconfigured(f"There is no stream {name!r}. The config has: {listed(self.streams)}.")
        return self.streams[name]
