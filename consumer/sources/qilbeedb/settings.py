"""The settings of a QilbeeDB stream."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from consumer.config import values
from consumer.config.settings import BaseStream, Section


class Scope(Section):
    project_id: values.Identifier
    mission_id: values.Identifier | None = None
    agent_id: values.Identifier
    visibility: Literal["shared", "private"]


class QilbeeStream(BaseStream):
    source: Literal["qilbeedb"]
    api_key_env: values.Variable = "QILBEE_API_KEY"
    tenant_id: values.Identifier
    subject_id: values.Identifier
    scope: Scope
    consumer_id: Annotated[str, AfterValidator(values.identifier(128))]
    page_size: int = Field(256, ge=1, le=256)
    read_concurrency: int | None = Field(None, ge=1, le=64)
    commit_seconds: float | None = Field(None, ge=0, le=3600)

    @classmethod
    def implied(cls, name: str) -> dict[str, Any]:
        return {"consumer_id": name}

    def reserved_headers(self) -> tuple[str, ...]:
        return ("authorization",)

    @property
    def private(self) -> bool:
        return self.scope.visibility == "private"

    @property
    def binding(self) -> dict[str, str | None]:
        names = {"source", "tenant_id", "subject_id", "consumer_id"}
        return self.model_dump(include=names) | self.scope.model_dump()
