"""Checks a set-up. It changes nothing, on the server or in the destination."""

import asyncio
import contextlib
from functools import partial
from pathlib import Path

from consumer.app import assembly, members
from consumer.base.location import is_postgres
from consumer.base.runtime import Runtime
from consumer.config import load
from consumer.doctor import groups, local, remote, targets
from consumer.doctor.results import Check, Results
from consumer.engine.handle import Destination
from consumer.errors import ConsumerError
from consumer.sources import registry


async def check_up(path: Path, runtime: Runtime, *, offline: bool) -> list[Check]:
    results, network = Results(), assembly.network_on(runtime)
    with results.checking("config"):
        config = load(path)
        with contextlib.suppress(ConsumerError):  # the destination's own check reports it
            if config.groups and not (offline and is_postgres(config.destination_url())):
                config = config.with_members(members.recorded(config))
        results.passed("config", f"{path} is valid. Its streams: {len(config.streams)}.")
    if results.failed:
        return results.checks
    if not (config.streams or config.groups):
        results.fail("config", "It has no stream. Add one, or see `consumer init --help`.")
    await targets.check(results, config, network, offline=offline)
    database, empty = local.check_destination(results, config, offline=offline)
    with contextlib.closing(database) if database else contextlib.nullcontext():
        destination = Destination(runtime, database) if database else None
        all_results = [results]
        visits = [groups.check(results, config, it, network, offline=offline) for it in config.groups]
        for name, settings in config.streams.items():
            all_results.append(own := Results(name))
            if (source := local.check_stream(own, config, name, network)) and not offline:
                position = partial(remote.check_position, own, name, source, destination, settings.handler, empty=empty)
                visits.append(registry.descriptor(settings.source).doctor(source, network, own, position))
        await asyncio.gather(*visits)
    return [check for each in all_results for check in each.checks]
