"""The settings of a SteamCall stream."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from consumer.config import values
from consumer.config.settings import BaseStream
from consumer.model import Indexing


class SteamCallStream(BaseStream):
    source: Literal["steamcall"]
    url: values.BaseUrl = Field("https://api.steamcall.com", description="The server's address.")
    api_key_env: values.Variable = Field(
        "STEAMCALL_API_KEY", description="The variable that holds the key, if no file does."
    )
    project_id: Annotated[str, AfterValidator(values.matching("prj_[0-9a-f]{32}", "prj_ and 32 hex digits"))] = Field(
        description="The Project's id."
    )
    follow: Literal["sse", "replay"] = Field("sse", description='With `"replay"`, it polls instead of streaming.')
    idle_seconds: float = Field(45, gt=0, le=50, description="The silence after which the event stream is reopened.")
    listing_pages: int = Field(1000, ge=1, description="The most pages that a load or a reconcile lists.")
    listing_seconds: float = Field(240, gt=0, le=3600, description="The longest time that it lists for.")
    webhook_keys_file: values.File | None = Field(None, description="The keys that sign SteamCall's webhooks.")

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
