"""Our requests, and the stand-in's answers to them, against the JSON Schema of QilbeeDB's routes."""

from consumer.sources.qilbeedb.api import ROUTES
from tests.engine.support import Traffic, halts, move_checkpoint, reconcile
from tests.sandbox.support import SHAPES, validator


def test_every_request_and_answer_of_a_whole_life_is_valid(world):
    traffic = Traffic(world)
    world.stream["scope"]["mission_id"] = "winter"
    world.source = world.qilbee.partition(mission_id="winter")
    world.use_key(world.qilbee.writer_key)
    world.run("activate", "cache", env={"QILBEE_API_KEY": world.qilbee.writer_key})
    world.faults.add("/batch", code="retrieval_busy")
    for _ in range(2):
        backup = world.qilbee.backup()
        world.source.write(40, "mixed")
        world.once()
    world.run("doctor")
    world.run("audit", "cache")
    move_checkpoint(world, 2, evidence="ticket:88")
    halts(world, "checkpoint_rewound")
    world.restore(backup, keep_checkpoints=True)
    world.run("diagnose", "cache", code=3)
    reconcile(world)
    world.source.write(60, "all")
    world.once()

    assert {exchange.path for exchange in traffic} | {"/openapi.json"} >= set(ROUTES.values())
    for exchange in traffic:
        if exchange.request is not None:
            validator(SHAPES[exchange.path].replace("Response", "Request")).validate(exchange.request)
        if exchange.answer is not None:
            validator(SHAPES[exchange.path] if exchange.status == 200 else "ErrorResponse").validate(exchange.answer)
