"""The settings of a QilbeeDB stream, and of a group of them."""

from typing import Annotated, Any, Literal

from consumer.base import globs
from consumer.config import members, values
from consumer.config.members import Member, ScopeFields
from consumer.config.section import Section
from consumer.config.settings import BaseGroup, BaseStream
from consumer.model import Indexing


class Scope(Section):
    project_id: values.Identifier
    mission_id: values.Identifier | None = None
    agent_id: values.Identifier
    visibility: Literal["shared", "private"]


class ScopeGlobs(Section):
    project_id: values.Globs = "*"
    mission_id: values.Globs = "*"  # a scope with no mission is matched as ""
    agent_id: values.Globs = "*"
    visibility: Literal["shared", "private", "*"] = "shared"


class QilbeeSettings(BaseStream):
    """What a stream and a group both have."""

    source: Literal["qilbeedb"]
    api_key_env: values.Variable = "QILBEE_API_KEY"
    tenant_id: values.Identifier
    subject_id: values.Identifier
    search: bool = True
    stemming: bool = False
    page_size: Annotated[int, values.within(1, 256)] = 256
    read_concurrency: Annotated[int, values.within(1, 64)] | None = None
    commit_seconds: Annotated[float, values.within(0, 3600)] | None = None

    def reserved_headers(self) -> tuple[str, ...]:
        return ("authorization",)

    @property
    def tenant(self) -> str:
        return self.tenant_id

    @property
    def subject(self) -> str:
        return self.subject_id

    def place_of(self, scope: ScopeFields, owner: str | None = None) -> object:
        owner = (owner or self.subject_id) if scope["visibility"] == "private" else None
        return self.url, self.tenant_id, members.as_text(scope), owner


class QilbeeStream(QilbeeSettings):
    scope: Scope
    consumer_id: Annotated[str, values.identifier(128)]

    @classmethod
    def implied(cls, name: str) -> dict[str, Any]:
        return {"consumer_id": name}

    @classmethod
    def group_class(cls) -> "type[QilbeeGroup]":
        return QilbeeGroup

    @property
    def indexing(self) -> Indexing:
        return "none" if not self.search else "stems" if self.stemming else "words"

    @property
    def private(self) -> bool:
        return self.scope.visibility == "private"

    @property
    def binding(self) -> dict[str, str | None]:
        names = ("source", "tenant_id", "subject_id", "consumer_id")
        return {name: getattr(self, name) for name in names} | vars(self.scope)

    @property
    def place(self) -> object:
        return self.place_of(vars(self.scope))


class QilbeeGroup(QilbeeSettings, BaseGroup):
    scopes: ScopeGlobs

    def matches(self, scope: ScopeFields) -> bool:
        return all(
            globs.matching([scope[field] or ""], *([it] if isinstance(it, str) else it))
            for field, it in vars(self.scopes).items()
        )

    def member_name(self, group: str, scope: ScopeFields, *, digest: bool = False) -> str:
        ids = [it for field in ("project_id", "agent_id", "mission_id") if (it := scope[field]) is not None]
        return members.name_for(group, scope, ids, private=scope["visibility"] == "private", digest=digest)

    def stream(self, member: Member) -> QilbeeStream:
        """One that returns is a new consumer, since the server still has the checkpoint of the one that was dropped."""
        consumer_id = member.name + (f"~{member.returns}" if member.returns else "")
        shared = {field: value for field, value in vars(self).items() if field != "scopes"}
        ids: dict[str, Any] = dict(member.scope)
        scope = Scope(**ids)  # the server has accepted them, whatever they hold
        return QilbeeStream(scope=scope, consumer_id=consumer_id, **shared)
