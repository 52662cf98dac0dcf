"""Brings a stream's search index in line with its settings, from the mirror alone."""

import logging

from consumer.base.logs import log
from consumer.engine.stream import Stream


def index_is_behind(stream: Stream) -> bool:
    return stream.progress.indexing != stream.indexing or stream.progress.reindexed is not None


async def reindex(stream: Stream) -> None:
    if index_is_behind(stream) and (records := stream.progress.records):
        log(logging.INFO, "reindexing", f"rebuilding the search index of {records:,} records", stream=stream.name)
    while index_is_behind(stream):
        await stream.write(lambda transaction: transaction.reindex(stream.indexing))
        stream.advances, stream.moves = stream.advances + 1, stream.moves + 1
