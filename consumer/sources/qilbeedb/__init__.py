"""QilbeeDB: a journal of changes to memory records, with a checkpoint for each consumer."""

from typing import Any

from consumer.ports import Column, View
from consumer.sources.descriptor import Descriptor

VIEW = View(
    "memories",
    [
        Column("record_id"),
        Column("revision"),
        Column("record", field="json"),
        Column("episode_type", field="kind"),
        Column("content", field="text"),
        Column("tags"),
        Column("created_at_millis"),
        Column("modified_at_millis"),
        Column("event_time_millis"),
        Column("valid_until_millis"),
        Column("expires_at_millis"),
        *(Column(name, "binding") for name in ("project_id", "agent_id", "mission_id", "visibility")),
        Column("metadata", field="metadata_json"),
    ],
)


class QilbeeDescriptor(Descriptor[Any]):
    view = VIEW
    complete_listing = True


DESCRIPTOR = QilbeeDescriptor()
