"""The settings of a SteamCall stream."""

from typing import Annotated, Literal

from consumer.config import values
from consumer.config.settings import BaseStream


class SteamCallStream(BaseStream):
    source: Literal["steamcall"]
    url: values.BaseUrl = "https://api.steamcall.com"
    api_key_env: values.Variable = "STEAMCALL_API_KEY"
    project_id: Annotated[str, values.matching("prj_[0-9a-f]{32}", "prj_ and 32 hex digits")]
    follow: Literal["sse", "replay"] = "sse"
    idle_seconds: Annotated[float, values.positive(50)] = 45
    listing_pages: Annotated[int, values.within(1)] = 1000
    listing_seconds: Annotated[float, values.positive(3600)] = 240
    webhook_keys_file: values.File | None = None

    def reserved_headers(self) -> tuple[str, ...]:
        return ("x-api-key", "last-event-id")

    @property
    def needs_receiver(self) -> bool:
        return self.webhook_keys_file is not None

    @property
    def binding(self) -> dict[str, str | None]:
        return {"source": self.source, "project_id": self.project_id}
