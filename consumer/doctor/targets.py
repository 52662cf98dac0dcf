"""Checks the webhooks and the sinks. Of these only Redis is contacted: a user's class might write as it starts."""

from consumer.config import Config
from consumer.delivery.sinks.target import SinkTarget
from consumer.delivery.targets import target_of
from consumer.doctor.results import Results
from consumer.errors import Retryable
from consumer.net.network import Network


async def check(results: Results, config: Config, network: Network, *, offline: bool) -> None:
    if used := {name for stream in config.streams for name in config.targets_of(stream)} & config.webhooks.keys():
        with results.checking("webhooks"):
            for name in sorted(used):
                target_of(config, name, network)
            results.passed("webhooks", "Their secrets and certificates can be used. Nothing was sent.")
    for name, settings in config.sinks.items():
        with results.checking("sinks"):
            target = SinkTarget(name, settings, config.folder, network.runtime)
            if settings.sink:
                results.passed("sinks", f"{name}: {settings.sink} imports. It was not started.")
            elif offline:
                results.skip("sinks", f"{name}: Redis is not contacted with --offline.")
            else:
                await check_redis(results, target)


async def check_redis(results: Results, target: SinkTarget) -> None:
    try:
        await target.call(lambda sink: sink.check())
        results.passed("sinks", f"{target.name}: Redis answers, and would take a write.")
    except Retryable as error:
        results.fail("sinks", f"{target.name}: {error.message}")
