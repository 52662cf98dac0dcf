"""Imported once by the fork server, so that each command starts with its imports and its validators ready."""

import gc
import pkgutil
import ssl
import sys
from importlib import import_module

import httpx
from pydantic import BaseModel

import consumer

LIBRARIES = ["encodings.idna", "encodings.utf_8_sig", "httpcore", "psycopg", "redis", "sqlite_utils"]
SUPPORT = [
    *("tests.support.defensive", "tests.support.processes"),
    *("tests.engine.support", "tests.commands.support", "tests.sinks.support"),
]
UNWANTED = ["numpy", "pandas"]  # sqlite-utils loads them if they are installed, and each fork would pay for their size


def build(model):
    if model.__module__.startswith("consumer."):
        model.model_rebuild()
    for subclass in model.__subclasses__():
        build(subclass)


sys.modules.update(dict.fromkeys(UNWANTED))
ours = [it.name for it in pkgutil.walk_packages(consumer.__path__, "consumer.") if it.name != "consumer.__main__"]
for name in LIBRARIES + ours + SUPPORT:
    import_module(name)
for name in UNWANTED:
    del sys.modules[name]
build(BaseModel)
ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), httpx.URL("http://127.0.0.1:1/")  # the first of each is slow
gc.freeze()  # or each child's collector would touch, and so copy, every page
