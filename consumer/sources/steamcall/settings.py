"""The settings of a SteamCall stream."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from consumer.config import values
from consumer.config.settings import BaseStream
from consumer.model import Indexing


class SteamCallStream(BaseStream):
    source: Literal["steamcall"]
    url: values.BaseUrl = "https://api.steamcall.com"
    api_key_env: values.Variable = "STEAMCALL_API_KEY"
    project_id: Annotated[str, AfterValidator(values.matching("prj_[0-9a-f]{32}", "prj_ and 32 hex digits"))]
    follow: Literal["sse", "replay"] = "sse"
    idle_seconds: float = Field(45, gt=0, le=50)
    listing_pages: int = Field(1000, ge=1)
    listing_seconds: float = Field(240, gt=0, le=3600)
    webhook_keys_file: values.File | None = None

    def reserved_headers(self) -> tuple[str, ...]:
        return ("x-api-key", "last-event-id")

    @property
    def indexing(self) -> Indexing:
        return "none"

    @property
    def needs_receiver(self) -> bool:
        return self.webhook_keys_file is not None

    @property
    def binding(self) -> dict[str, str | None]:
        return self.model_dump(include={"source", "project_id"})
