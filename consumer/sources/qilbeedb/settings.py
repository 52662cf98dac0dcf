"""The settings of a QilbeeDB stream, and of a group of them."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from consumer.base import selection
from consumer.config import values
from consumer.config.settings import BaseGroup, BaseStream, Member, ScopeFields, Section, name_for, scope_as_text
from consumer.model import Indexing


class Scope(Section):
    project_id: values.Identifier = Field(description="The project.")
    mission_id: values.Identifier | None = Field(None, description="The mission. Having none is a scope of its own.")
    agent_id: values.Identifier = Field(description="The agent.")
    visibility: Literal["shared", "private"] = Field(description='Either `"shared"` or `"private"`.')


class ScopeGlobs(Section):
    project_id: values.Globs = Field("*", description="The projects.")
    mission_id: values.Globs = Field("*", description='The missions. A scope with no mission matches `""` and `"*"`.')
    agent_id: values.Globs = Field("*", description="The agents.")
    visibility: Literal["shared", "private", "*"] = Field("shared", description='It may also be `"private"` or `"*"`.')


class QilbeeSettings(BaseStream):
    """What a stream and a group both have."""

    source: Literal["qilbeedb"]
    api_key_env: values.Variable = Field(
        "QILBEE_API_KEY", description="The variable that holds the key, if no file does."
    )
    tenant_id: values.Identifier = Field(description="The key's tenant.")
    subject_id: values.Identifier = Field(description="The key's subject.")
    search: bool = Field(True, description="Keeps a search index.")
    stemming: bool = Field(False, description="Lets a search find other forms of an English word.")
    page_size: int = Field(256, ge=1, le=256, description="The number of events in a page.")
    read_concurrency: int | None = Field(
        None, ge=1, le=64, description="Fixes the number of reads in flight, which is otherwise paced."
    )
    commit_seconds: float | None = Field(
        None, ge=0, le=3600, description="Fixes the least time between checkpoint commits."
    )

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
        return self.url, self.tenant_id, scope_as_text(scope), owner


class QilbeeStream(QilbeeSettings):
    scope: Scope = Field(description="A table that says which scope to follow.")
    consumer_id: Annotated[str, AfterValidator(values.identifier(128))] = Field(
        description="Names the server's checkpoint. Each mirror of a scope needs its own."
    )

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
    scopes: ScopeGlobs = Field(description="A table that says which scopes to follow.")

    def matches(self, scope: ScopeFields) -> bool:
        return all(
            selection.matching([scope[field] or ""], *([it] if isinstance(it, str) else it))
            for field, it in self.scopes
        )

    def member_name(self, group: str, scope: ScopeFields, *, digest: bool = False) -> str:
        ids = [it for field in ("project_id", "agent_id", "mission_id") if (it := scope[field]) is not None]
        return name_for(group, scope, ids, private=scope["visibility"] == "private", digest=digest)

    def stream(self, member: Member) -> QilbeeStream:
        """Returns the settings of one member.

        A member that returns after a drop gets a new consumer id, because the server still has the old one's
        checkpoint.
        """
        consumer_id = member.name + (f"~{member.returns}" if member.returns else "")
        shared = {field: value for field, value in self if field != "scopes"}
        ids: dict[str, Any] = dict(member.scope)
        scope = Scope.model_construct(**ids)  # the server has accepted them, whatever they hold
        return QilbeeStream.model_construct(self.model_fields_set, scope=scope, consumer_id=consumer_id, **shared)
