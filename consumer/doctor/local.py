"""The checks that need no source: the destination, its disk, and the files that the config names."""

import os
import shutil
import time
from pathlib import Path

from consumer import assembly
from consumer.config import Config, SteamCallStream
from consumer.doctor.chart import Chart
from consumer.effects import effects_for
from consumer.errors import Misconfigured
from consumer.network import Network
from consumer.ports import Source
from consumer.sources.steamcall.deliveries import read_keys
from consumer.status import leftovers_among, leftovers_note, stored_statuses
from consumer.store import database_of
from consumer.store.database import Database, NoMirror
from consumer.webhooks.target import targets_of

MIB = 2**20
FREE_BYTES_LEAST = 64 * MIB
FREE_BYTES_ROOMY = 512 * MIB


def check_destination(chart: Chart, config: Config, *, offline: bool) -> Database | None:
    """Returns it, open for reading, if it holds a mirror."""
    with chart.checking("destination"):
        url = config.destination_url()
        if "://" not in url:
            require_writable(Path(url))
            check_disk(chart, Path(url))
        elif offline:
            chart.skip("destination", "PostgreSQL is not contacted with --offline.")
            return None
        else:
            chart.skip("disk", "The free space of PostgreSQL cannot be seen from here.")
        try:
            database = database_of(config, "read")
        except NoMirror:
            chart.passed("destination", "It holds no mirror yet; `consumer run` creates one.")
            return None
        chart.passed("destination", f"{database.label} holds a mirror that this build can use.")
        with database.read() as sql:
            if leftovers := leftovers_among(stored_statuses(sql, int(time.time() * 1000)), config):
                chart.warn("streams", leftovers_note(leftovers))
        return database
    return None


def require_writable(path: Path) -> None:
    if not os.path.isdir(path.parent):
        raise Misconfigured(f"There is no folder {path.parent}. Create it, or correct destination.url.")
    for needed in (path.parent, path):
        if os.path.exists(needed) and not os.access(needed, os.W_OK):
            raise Misconfigured(f"{needed} is not writable. Run as the worker's user, or correct its permissions.")


def check_disk(chart: Chart, path: Path) -> None:
    free, size = shutil.disk_usage(path.parent).free, path.stat().st_size if path.exists() else 0
    said = f"{free // MIB:,} MiB is free, and the mirror takes {size // MIB:,} MiB."
    if free < FREE_BYTES_LEAST:
        chart.fail("disk", f"{said} Free some space: the worker stalls when it cannot write.")
    elif free < max(FREE_BYTES_ROOMY, size):
        chart.warn("disk", f"{said} Free some space: a reconcile keeps each row that it replaces.")
    else:
        chart.passed("disk", said)


def check_webhooks(chart: Chart, config: Config, network: Network) -> None:
    if config.webhooks:
        with chart.checking("webhooks"):
            targets_of(config, list(config.streams), network)
            chart.passed("webhooks", "Their secrets and certificates can be used. Nothing was sent.")


def check_stream(chart: Chart, config: Config, name: str, network: Network) -> Source | None:
    """Returns its source, if its key can be read."""
    settings = config.stream(name)
    if settings.handler:
        with chart.checking("handler"):
            effects_for(config, name)
            chart.passed("handler", f"{settings.handler} imports, and takes a batch and a database.")
    if isinstance(settings, SteamCallStream) and settings.webhook_keys_file:
        with chart.checking("receiver"):
            read_keys(settings.webhook_keys_file)
            chart.passed("receiver", f"{settings.webhook_keys_file} holds signing keys.")
    with chart.checking("key"):
        source = assembly.source_of(settings, network)
        chart.passed("key", f"{settings.api_key_file or f'${settings.api_key_env}'} holds one key.")
        return source
    return None
