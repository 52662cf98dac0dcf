"""What happens in a page's transaction besides the mirror: a user's handler, and the outbox."""

from consumer.config import Config
from consumer.store.transaction import Effect


def effects_for(config: Config, name: str) -> list[Effect]:
    return []
