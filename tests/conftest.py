import contextlib
import gc
import signal
import threading

import pytest
from hypothesis import settings

from consumer.sandbox.service import Faults
from tests.support import defensive  # noqa: F401
from tests.support.destinations import Cluster, PostgresSchema, SqliteFile
from tests.support.world import World

settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("quick")
# A shell starts a background job with Ctrl-C ignored, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(10_000)


def pytest_generate_tests(metafunc):
    if "destination" in metafunc.fixturenames:
        marked = metafunc.definition.get_closest_marker
        if marked("both") or marked("postgres"):
            metafunc.parametrize(
                "destination", ["sqlite", "postgres"] if marked("both") else ["postgres"], indirect=True
            )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test fails if a fault that it added never fired, since it then tested less than it says."""
    added, add = [], Faults.add

    def noting(*arguments, **effects):
        fault = add(*arguments, **effects)
        if threading.current_thread() is threading.main_thread():  # else another fault queued it, as in a chain
            added.append(fault)
        return fault

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Faults, "add", noting)
        result = yield
    if unfired := [fault.route_suffix for fault in added if fault.times != 0 and not fault.fired]:
        pytest.fail(f"The faults on these routes never fired: {unfired}", pytrace=False)
    return result


@pytest.fixture(scope="session")
def cluster():
    with contextlib.closing(Cluster(fsync=False)) as started:  # no test cuts the power
        yield started


@pytest.fixture
def destination(request, tmp_path):
    """SQLite, unless the test is marked `postgres` or `both`."""
    if getattr(request, "param", "sqlite") == "sqlite":
        yield SqliteFile(tmp_path)
    else:
        with contextlib.closing(PostgresSchema(request.getfixturevalue("cluster"))) as schema:
            yield schema


@pytest.fixture
def world(tmp_path, destination):
    with contextlib.closing(World(tmp_path, destination)) as made:
        yield made
