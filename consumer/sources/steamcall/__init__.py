"""SteamCall: a Project's events about inventory refreshes, followed from an opaque cursor."""

from typing import Any

from consumer.ports import Column, View
from consumer.sources.descriptor import Descriptor

VIEW = View(
    "refreshes",
    [
        Column("refresh_id", field="record_id"),
        *(Column(name, "json") for name in ("state", "outcome", "created_at", "updated_at", "completed_at")),
        Column("history_available", "json_flag"),
        Column("record", field="json"),
        Column("project_id", "binding"),
    ],
)


class SteamCallDescriptor(Descriptor[Any]):
    view = VIEW


DESCRIPTOR = SteamCallDescriptor()
