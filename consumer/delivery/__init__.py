"""What happens in a page's transaction besides the mirror: a user's handler, and the outbox."""

from consumer.config import Config
from consumer.delivery.handler import Handler
from consumer.delivery.importing import import_handler
from consumer.delivery.webhook import Webhook
from consumer.store.transaction import Effect


def effects_for(config: Config, name: str) -> list[Effect]:
    """The handler comes last, so that nothing it does to a record can reach a webhook."""
    effects: list[Effect] = [Webhook(hook, settings) for hook, settings in config.webhooks_of(name).items()]
    if handler := config.stream(name).handler:
        effects.append(Handler(handler, import_handler(handler, config.folder)))
    return effects
