"""The check that every source's server gets: whether it accepts the key and the mirror's witness."""

from consumer.doctor.results import Results
from consumer.engine.handle import Destination
from consumer.engine.jobs.diagnose import find_halt
from consumer.engine.stream import Stream
from consumer.errors import ConsumerError, Halt, Waiting
from consumer.ports import ResumePoint, Source
from consumer.reasons import Reason
from consumer.store import streams


async def check_position(
    results: Results, name: str, source: Source, destination: Destination | None, handler: str | None, *, empty: bool
) -> None:
    """With no `destination`, `empty` says whether there is no mirror, or one that cannot be read."""
    with results.checking("position"):
        try:
            if destination and await has_sound_witness(Stream(destination, name, source), handler):
                results.passed("position", "The server accepts the key and the mirror's witness.")
            else:
                await source.diagnose(ResumePoint(None, None))
                results.passed("position", "The server accepts the key, and nothing hinders a first load.")
        except Waiting as waiting:
            results.warn("position", f"{waiting.message} Write a record, or run `consumer activate {name}`.")
        except Halt as halt:
            if halt.reason != Reason.WITNESS_MISSING:
                raise
            if not (destination or empty):
                return results.skip("position", "The server accepts the key. The mirror's witness cannot be read yet.")
            raise ConsumerError(
                f"{halt.message} If it is another worker's, give this stream another consumer_id. If this mirror "
                f"was lost, run `consumer run --once`, which halts, and then `consumer reconcile {name}`."
            ) from None


async def has_sound_witness(stream: Stream, handler: str | None) -> bool:
    """False if it has none yet. Raises if the stream is halted, or would halt."""
    if await stream.destination.read(lambda sql: streams.named(sql, stream.name, 0)) is None:
        return False
    found = await find_halt(stream)
    if halt := stream.progress.halt:
        raise ConsumerError(f"The stream is halted ({halt.reason}). {halt.message}")
    if found:
        raise found
    stream.progress.require_handler(stream.name, handler)
    return stream.progress.witness is not None
