"""A backfill from end to end: which effect it goes to, and who delivers it."""

from collections.abc import Callable
from functools import partial

from consumer.base.runtime import Runtime, race
from consumer.config import Config
from consumer.delivery.dispatcher import Dispatcher
from consumer.delivery.resend import backfill, has_worker
from consumer.delivery.webhook import Webhook
from consumer.engine.stream import Stream
from consumer.errors import Misconfigured
from consumer.net.network import Network
from consumer.store import outbox


def target_named(config: Config, stream: str, name: str) -> str:
    """The name of that effect. A webhook that is called "handler" comes before the handler."""
    webhooks, handler = config.webhooks_of(stream), config.stream(stream).handler
    if name in webhooks:
        if not Webhook(name, webhooks[name]).sends_records:
            raise Misconfigured(f"Webhook {name} takes no records. Add {outbox.RECORDS!r} to its types.")
        return name
    if name in config.webhooks:
        raise Misconfigured(f"Webhook {name} does not take {stream}. Name the stream in webhooks.{name}.streams.")
    if handler and name in ("handler", handler):
        return handler
    known = ", ".join([*webhooks, *(["handler"] if handler else [])]) or "none"
    raise Misconfigured(f"{stream} has no webhook or handler called {name!r}. It has: {known}.")


async def send_mirror(
    config: Config, target: str, network_on: Callable[[Runtime], Network], stream: Stream, *, restart: bool
) -> dict[str, int]:
    """With no worker running, it also delivers, for as long as the receiver accepts."""
    [effect] = [effect for effect in stream.effects if effect.name == target]
    if not isinstance(effect, Webhook):
        return await backfill(stream, effect, None, restart=restart) | {"waiting": 0}
    queue = partial(backfill, stream, effect, effect.spare, restart=restart)

    async def queue_and_deliver(dispatcher: Dispatcher) -> dict[str, int]:
        queued = await queue()
        await dispatcher.drained(or_failing=True)
        return queued

    if has_worker(await stream.stored()):
        done = await queue()
    else:
        alone = config.model_copy(update={"webhooks": {target: config.webhooks[target]}})
        dispatcher = Dispatcher(alone, [stream.name], stream.destination, network_on(stream.destination.runtime))
        done = await race(queue_and_deliver(dispatcher), dispatcher.run())
    return done | {"waiting": await stream.destination.read(lambda sql: outbox.records_waiting(sql, stream.id, target))}
