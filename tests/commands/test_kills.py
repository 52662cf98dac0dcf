"""`reconcile --apply` is killed before and after each of its writes and requests."""

import contextlib
import itertools
import os
import signal
from collections import Counter
from functools import partial

import pytest

from tests.commands.support import APPLY, displaced_by, exported, halted, texts_in
from tests.support.world import STREAM


def die_at(moment, only_the_end):
    """Runs in the command's process. With `only_the_end`, moments count from the recovery request."""
    from consumer.net.http import HttpConnection
    from consumer.store.postgres.database import Postgres
    from consumer.store.sqlite.database import Sqlite

    moments, counting = itertools.count(), not only_the_end

    def pass_a_moment():
        if counting and next(moments) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    def send(line, request, real=HttpConnection.send):
        nonlocal counting
        counting = counting or request.route == "recover"
        pass_a_moment()
        response = real(line, request)
        pass_a_moment()
        return response

    def mortal(real):
        @contextlib.contextmanager
        def write(database):
            with real(database) as sql:
                yield sql
                pass_a_moment()
            pass_a_moment()

        return write

    HttpConnection.send, Sqlite.write, Postgres.write = send, mortal(Sqlite.write), mortal(Postgres.write)


def test_a_kill_around_the_recovery_request_leaves_one_receipt(world):
    kill_at_each_moment(world, only_the_end=True)


@pytest.mark.both
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_same_command_finishes_the_job_after_a_kill_at_each_step(world):
    kill_at_each_moment(world, only_the_end=False)


def kill_at_each_moment(world, only_the_end):
    before = halted(world, records=300)
    source, destination = world.qilbee.backup(), world.destination.backup()
    wanted = displaced_by(before, world.source.visible())
    for moment in itertools.count():
        code = world.start(*APPLY, before=partial(die_at, moment, only_the_end)).wait().code
        assert code in (0, -signal.SIGKILL)
        assert world.state()[0] == "halted" or world.mirror() == world.source.visible()
        done = world.run(*APPLY, "--json").json()
        assert (done["added"], done["changed"], done["removed"], done["epoch"]) == (13, 3, 5, 2), moment
        assert world.mirror() == world.source.visible()
        assert world.source.recoveries(STREAM) == [done["receipt"]]
        rows = exported(world, f"lost-{moment}.jsonl")
        causes = Counter(row["cause"] for row in rows)
        assert causes == {"lost_create": 5, "lost_update": 2, "lost_delete": 1, "conflict": 1}, moment
        assert texts_in(rows) == wanted
        if code == 0:
            break
        world.restore(source)
        world.destination.restore(destination)
    assert moment >= (4 if only_the_end else 24)
