"""A backfill from end to end: which effect it goes to, and who delivers it."""

from collections.abc import Callable
from functools import partial

from consumer.config import Config
from consumer.effects.webhook import Webhook
from consumer.engine.backfill import backfill, has_worker
from consumer.engine.stream import Stream
from consumer.errors import Misconfigured
from consumer.network import Network
from consumer.runtime import Runtime, race
from consumer.store import outbox
from consumer.webhooks.courier import Courier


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

    async def queue_and_deliver(courier: Courier) -> dict[str, int]:
        queued = await queue()
        await courier.drained(or_failing=True)
        return queued

    if has_worker(await stream.stored()):
        done = await queue()
    else:
        alone = config.model_copy(update={"webhooks": {target: config.webhooks[target]}})
        courier = Courier(alone, [stream.name], stream.site, network_on(stream.site.runtime))
        done = await race(queue_and_deliver(courier), courier.run())
    return done | {"waiting": await stream.site.read(lambda sql: outbox.records_waiting(sql, stream.id, target))}
