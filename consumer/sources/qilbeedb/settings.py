"""The settings of a QilbeeDB stream, and of a group of them."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from consumer.base import globs
from consumer.config import members, values
from consumer.config.members import Member, ScopeFields
from consumer.config.remote import Section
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
    page_size: int = Field(256, ge=1, le=256)
    read_concurrency: int | None = Field(None, ge=1, le=64)
    commit_seconds: float | None = Field(None, ge=0, le=3600)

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
    consumer_id: Annotated[str, AfterValidator(values.identifier(128))]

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
        names = {"source", "tenant_id", "subject_id", "consumer_id"}
        return self.model_dump(include=names) | self.scope.model_dump()

    @property
    def place(self) -> object:
        return self.place_of(self.scope.model_dump())


class QilbeeGroup(QilbeeSettings, BaseGroup):
    scopes: ScopeGlobs

    def matches(self, scope: ScopeFields) -> bool:
        return all(
            globs.matching([scope[field] or ""], *([it] if isinstance(it, str) else it)) for field, it in self.scopes
        )

    def member_name(self, group: str, scope: ScopeFields, *, digest: bool = False) -> str:
        ids = [it for field in ("project_id", "agent_id", "mission_id") if (it := scope[field]) is not None]
        return members.name_for(group, scope, ids, private=scope["visibility"] == "private", digest=digest)

    def stream(self, member: Member) -> QilbeeStream:
        """One that returns is a new consumer, since the server still has the checkpoint of the one that was dropped."""
        consumer_id = member.name + (f"~{member.returns}" if member.returns else "")
        shared = {field: value for field, value in self if field != "scopes"}
        ids: dict[str, Any] = dict(member.scope)
        scope = Scope.model_construct(**ids)  # the server has accepted them, whatever they hold
        return QilbeeStream.model_construct(self.model_fields_set, scope=scope, consumer_id=consumer_id, **shared)
