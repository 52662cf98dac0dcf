"""The settings, with their defaults and limits. Those of one source are in its folder."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from consumer.base import globs
from consumer.base.location import is_postgres, mistake_in
from consumer.base.secrets import read_secret
from consumer.base.text import listed
from consumer.config import values
from consumer.config.members import Member, ScopeFields
from consumer.config.remote import Remote, Section
from consumer.config.targets import SinkSettings, WebhookSettings
from consumer.errors import Misconfigured
from consumer.model import Indexing
from consumer.sources import registry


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


class Config(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="CONSUMER_", env_nested_delimiter="__", extra="forbid")

    destination: DestinationSettings
    ops: Ops = Field(default_factory=Ops)
    receiver: Receiver | None = None
    defaults: dict[str, dict[str, Any]] = {}
    streams: dict[values.Name, Annotated[BaseStream, BeforeValidator(of_its_source)]] = {}
    groups: dict[values.GroupName, Annotated[BaseGroup, BeforeValidator(partial(of_its_source, group=True))]] = {}
    webhooks: dict[values.Name, WebhookSettings] = {}
    sinks: dict[values.Name, SinkSettings] = {}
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
        if both := self.webhooks.keys() & self.sinks.keys():
            raise ValueError(f"{min(both)} names both a webhook and a sink. Rename one of them")
        for name, target in self.targets.items():
            if unknown := [it for it in target.streams or () if not globs.could_match(it, self.streams, self.groups)]:
                raise ValueError(f"{self.kind_of(name)}s.{name}.streams names {min(unknown)!r}, which is no stream")
        keyspaces = {name: keyspace for name, sink in self.sinks.items() if (keyspace := sink.keyspace())}
        for one, other in combinations(keyspaces, 2):
            if keyspaces[one] == keyspaces[other] and (shared := self._taken_by_both(one, other)):
                raise ValueError(
                    f"sinks {one} and {other} would both write {shared} to the same keys of one Redis. "
                    "Remove one of them, or give it another prefix or other streams"
                )
        return self

    def _taken_by_both(self, one: str, other: str) -> str | None:
        """A stream, or a group, that these two sinks share."""
        for name in self.streams:
            if {one, other} <= self.targets_of(name).keys():
                return name
        ours, theirs = (("*",) if (it := self.sinks[name].streams) is None else it for name in (one, other))
        for group in self.groups:
            members = [it for it in ours if globs.overlap(it, f"{group}.*")]
            if any(globs.overlap(a, b) and globs.overlap(b, f"{group}.*") for a in members for b in theirs):
                return f"members of {group}"
        return None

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

    @property
    def targets(self) -> dict[str, WebhookSettings | SinkSettings]:
        return {**self.webhooks, **self.sinks}

    def kind_of(self, target: str) -> str:
        return "sink" if target in self.sinks else "webhook"

    def targets_of(self, name: str) -> dict[str, WebhookSettings | SinkSettings]:
        """A stream with a private scope reaches only the webhooks and sinks that name it."""
        private = self.stream(name).private
        return {key: it for key, it in self.targets.items() if globs.admits(it.streams, name, private=private)}

    def stream(self, name: str) -> BaseStream:
        if name not in self.streams:
            raise Misconfigured(f"There is no stream {name!r}. The config has: {listed(self.streams)}.")
        return self.streams[name]
