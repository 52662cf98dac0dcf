"""Every source, by the name that a config gives it. Importing this module imports none of them."""

from importlib import import_module
from typing import Any

from consumer.ports import Source
from consumer.sources.descriptor import Descriptor

PACKAGES = {
    "qilbeedb": "consumer.sources.qilbeedb",
    "steamcall": "consumer.sources.steamcall",
}
NAMES = PACKAGES.keys()


def descriptor(name: str) -> Descriptor[Any, Source]:
    found: Descriptor[Any, Source] = import_module(PACKAGES[name]).DESCRIPTOR
    return found
