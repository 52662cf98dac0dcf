"""Checks a set-up. It writes nothing, to the server or to the destination."""

import asyncio
import contextlib
from pathlib import Path

from consumer import assembly
from consumer.config import SteamCallStream, load
from consumer.doctor import local, remote
from consumer.doctor.chart import Chart, Check
from consumer.engine.seat import Site
from consumer.runtime import Runtime


async def check_up(path: Path, runtime: Runtime, *, offline: bool) -> list[Check]:
    chart, network = Chart(), assembly.network_on(runtime)
    with chart.checking("config"):
        config = load(path)
        chart.passed("config", f"{path} is valid. Its streams: {len(config.streams)}.")
    if chart.failed:
        return chart.checks
    if not config.streams:
        chart.fail("config", "It has no stream. Add one, or write a config with `consumer init`.")
    local.check_webhooks(chart, config, network)
    database = local.check_destination(chart, config, offline=offline)
    with contextlib.closing(database) if database else contextlib.nullcontext():
        site = Site(runtime, database) if database else None
        charts, visits = [chart], []
        for name, settings in config.streams.items():
            charts.append(own := Chart(name))
            if (source := local.check_stream(own, config, name, network)) and not offline:
                streamed = isinstance(settings, SteamCallStream) and settings.follow == "sse"
                visits.append(remote.Visit(own, name, source, site, network).check(streamed=streamed))
        await asyncio.gather(*visits)
    return [check for each in charts for check in each.checks]
