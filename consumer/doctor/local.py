"""The checks that need no source: the destination, its disk, and the files that the config names."""

import os
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from consumer.app import assembly
from consumer.base.location import is_postgres
from consumer.config import Config
from consumer.delivery.handler import handler_of
from consumer.delivery.waiting import obstacles
from consumer.doctor.results import Results
from consumer.errors import Misconfigured
from consumer.net.network import Network
from consumer.ops.status import leftovers_among, leftovers_note, stored_statuses
from consumer.ports import Source
from consumer.sources import registry
from consumer.store import database_of
from consumer.store.database import Database, NoMirror
from consumer.store.schema import NeedsMigration, require_current

MIB = 2**20
FREE_BYTES_LEAST = 64 * MIB
FREE_BYTES_ROOMY = 512 * MIB


class Found(NamedTuple):
    database: Database | None = None  # open for reading
    empty: bool = False  # with neither, it may hold a witness that we cannot read


def check_destination(results: Results, config: Config, *, offline: bool) -> Found:
    with results.checking("destination"):
        url = config.destination_url()
        if not is_postgres(url):
            require_writable(Path(url))
            check_disk(results, Path(url))
        elif offline:
            results.skip("destination", "PostgreSQL is not contacted with --offline.")
            return Found()
        else:
            results.skip("disk", "The free space of PostgreSQL cannot be seen from here.")
        try:
            database = database_of(config, "check")
        except NoMirror:
            results.passed("destination", "It holds no mirror yet; `consumer run` creates one.")
            return Found(empty=True)
        except NeedsMigration:
            results.passed("destination", "It holds a mirror of an earlier format, which `consumer run` migrates.")
            return Found()
        with database.read() as sql:
            require_current(sql, writing=True)
            results.passed("destination", f"{database.label} holds a mirror that this build can use.")
            if leftovers := leftovers_among(stored_statuses(sql, int(time.time() * 1000)), config):
                results.warn("streams", leftovers_note(leftovers))
            for obstacle in obstacles(sql, config):
                said = "{webhook} of {stream} is {state}. {reason}".format(**obstacle)
                results.warn(f"{obstacle['kind']}s", f"{obstacle['kind'].title()} {said}")
        return Found(database)
    return Found()


def require_writable(path: Path) -> None:
    if not os.path.isdir(path.parent):
        raise Misconfigured(f"There is no folder {path.parent}. Create it, or correct destination.url.")
    for needed in (path.parent, path):
        if os.path.exists(needed) and not os.access(needed, os.W_OK):
            raise Misconfigured(f"{needed} is not writable. Run as the worker's user, or correct its permissions.")


def check_disk(results: Results, path: Path) -> None:
    free, size = shutil.disk_usage(path.parent).free, path.stat().st_size if path.exists() else 0
    said = f"{free // MIB:,} MiB is free, and the mirror takes {size // MIB:,} MiB."
    if free < FREE_BYTES_LEAST:
        results.fail("disk", f"{said} Free some space: the worker stalls when it cannot write.")
    elif free < max(FREE_BYTES_ROOMY, size):
        results.warn("disk", f"{said} Free some space: a reconcile keeps each row that it replaces.")
    else:
        results.passed("disk", said)


def check_stream(results: Results, config: Config, name: str, network: Network) -> Source | None:
    """Returns its source, if its key can be read."""
    settings = config.stream(name)
    if settings.handler:
        with results.checking("handler"):
            handler_of(config, name)
            results.passed("handler", f"{settings.handler} imports, and takes a batch and a database.")
    with results.checking("receiver"):
        if intake := registry.descriptor(settings.source).intake(settings):
            results.passed("receiver", f"{intake.keys_file} holds signing keys.")
    with results.checking("key"):
        source = assembly.source_of(settings, network)
        results.passed("key", f"{settings.api_key_file or f'${settings.api_key_env}'} holds one key.")
        return source
    return None
