"""No record's text reaches a log."""

import subprocess
import sys

import pytest

from tests.commands.support import on_a_terminal
from tests.effects.support import use_handler
from tests.engine.support import loaded
from tests.support import eventually

SECRET = "jane roe tested positive"


def printed(done):
    return done.out + done.err


@pytest.mark.parametrize(("command", "code"), [("verify", 1), ("reconcile", 0)])
def test_samples_show_text_only_on_a_terminal_or_when_asked(world, command, code):
    loaded(world)
    with world.source.unjournaled():
        record = world.source.create(SECRET)
    for form in ([], ["--json"]):
        said = printed(world.run(command, "cache", *form, code=code))
        assert record in said and SECRET not in said
        assert SECRET in world.run(command, "cache", *form, "--show-text", code=code).out
    assert SECRET in str(on_a_terminal(world, command, "cache"))


FAILURES = {
    "ValueError": "int(batch.puts[0].text)",
    "LookupError": "raise LookupError('no shelf') from ValueError(batch.puts[0].text)",
    "SQLITE_ERROR": "db.execute('SELECT json_extract(1, ?)', [batch.puts[0].text])",
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_handlers_failure_is_logged_with_its_place_and_class_but_not_its_words(world, failure):
    use_handler(world, FAILURES[failure])
    world.source.create(SECRET)
    daemon = world.start()
    [line, *_] = eventually(lambda: daemon.logs("handler_failed"))
    assert failure in line["traceback"] and "shop.py" in line["traceback"] and SECRET not in daemon.err


def test_a_protocol_error_does_not_quote_the_value(world):
    loaded(world)
    world.source.create()

    def spoil(answer):
        answer["diagnostics"]["witness_status"] = SECRET

    world.faults.add("/diagnose", rewrite=spoil, times=None)
    said = printed(world.once(code=3)) + printed(world.run("status", code=3))
    assert "protocol_violation" in said and SECRET not in said


@pytest.mark.both
def test_a_database_error_does_not_quote_the_row(world):
    loaded(world)
    if world.destination.kind == "sqlite":
        world.rows("CREATE TRIGGER t AFTER INSERT ON witness_records BEGIN SELECT json_extract(1, new.record); END")
    else:
        world.rows("ALTER TABLE witness_records ADD CHECK (record::int > 0) NOT VALID")
    world.source.create(SECRET)
    said = printed(world.once(code=1))
    assert "That transaction changed nothing" in said and SECRET not in said


def test_a_crash_does_not_quote_a_record():
    program = "import sys; from consumer.base import logs; logs.configure(20); int(sys.argv[1])"
    said = subprocess.run([sys.executable, "-c", program, SECRET], capture_output=True, text=True).stderr
    assert "ValueError" in said and SECRET not in said
