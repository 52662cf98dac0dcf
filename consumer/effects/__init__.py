"""What happens in a page's transaction besides the mirror: a user's handler, and the outbox."""

from consumer.config import Config
from consumer.effects.handler import Handler
from consumer.effects.importing import import_handler
from consumer.store.transaction import Effect


def effects_for(config: Config, name: str) -> list[Effect]:
    handler = config.stream(name).handler
    return [Handler(handler, import_handler(handler, config.folder))] if handler else []
