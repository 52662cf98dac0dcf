"""Setting PostgreSQL up, and each way that it can be set up wrongly."""

import contextlib
import subprocess
import sys

import pytest

from tests.fleet.support import replica, states, until_shown
from tests.support import eventually
from tests.support.destinations import PASSWORD, Cluster
from tests.support.world import STREAM

on_postgres = pytest.mark.postgres


def without_the_driver():
    sys.modules["psycopg"] = None
    sys.modules.pop("consumer.store.postgres.database", None)


def refusal(world, *command, code=2, **options):
    done = world.run(*command or ("run", "--once"), code=code, **options)
    assert PASSWORD not in done.out + done.err
    return done.err


def test_a_sqlite_user_never_imports_the_driver(world):
    world.source.write(3)
    command = [sys.executable, "-X", "importtime", "-m", "consumer", "run", "--once", "--config", world.save()]
    imported = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert "sqlite_utils" in imported
    assert "psycopg" not in imported


def test_a_url_without_the_extra_names_the_install_command(world):
    world.config["destination"]["url"] = f"postgresql://worker:{PASSWORD}@127.0.0.1:{world.port}/postgres"
    assert "pip install '.[postgres]'" in refusal(world, before=without_the_driver)


@on_postgres
@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        (PASSWORD, f"{PASSWORD}x", "password authentication failed"),
        (f":{PASSWORD}", "", "no password supplied"),
        ("/postgres", "/absent", 'database "absent" does not exist'),
        ("/postgres", "/postgres?sslmode=sometimes", "invalid sslmode"),
        ("/postgres", "/postgres?sslmode=require", "does not support SSL"),
        ("/postgres", "/postgres?connect_timeout=soon", "connect_timeout"),
        ("/postgres", "/postgres?colour=red", "malformed"),
        (PASSWORD, f"a@{PASSWORD}", "percent-encode"),
        (PASSWORD, f"a/{PASSWORD}", "percent-encode"),
        (PASSWORD, f"{PASSWORD}%zz", "percent-encode"),
        ("@127.0.0.1:", "/", "malformed"),
    ],
)
def test_a_wrong_url_is_explained_without_its_password(world, right, wrong, said):
    world.config["destination"]["url"] = world.destination.url.replace(right, wrong)
    assert said in refusal(world, "run")
    assert said in refusal(world, "status")


@on_postgres
@pytest.mark.parametrize("schema", ["public", "absent"])
def test_a_missing_privilege_is_explained(world, schema):
    world.config["destination"]["schema"] = schema
    assert "Give this user a schema that it owns" in refusal(world)


@on_postgres
def test_a_mirror_that_is_closed_to_this_user_is_explained(world, cluster):
    world.source.activate()
    world.once()
    cluster.admin(f"ALTER SCHEMA {world.destination.schema} OWNER TO admin")
    assert "permission denied" in refusal(world)
    assert "permission denied" in refusal(world, "status")


@on_postgres
def test_a_schema_with_a_table_of_the_same_name_is_left_as_it_was(world):
    world.destination.rows("CREATE TABLE refreshes (id int)")
    assert "needs the name refreshes" in refusal(world)
    assert world.destination.rows("SELECT to_regclass('witness_streams')") == [(None,)]


@on_postgres
def test_a_replica_is_refused_and_once_promoted_is_seen_to_have_lagged(world, cluster):
    world.source.write(5, "creates")
    world.once()
    with contextlib.closing(Cluster(primary=cluster)) as lagging:
        world.source.write(5, "creates")
        world.once()
        world.config["destination"]["url"] = lagging.url
        assert "read-only replica" in refusal(world)
        assert "read-only replica" in refusal(world, "reconcile", STREAM, "--apply", "--evidence", "drill")
        assert world.status()["records"] == 5

        hosts = f"127.0.0.1:{cluster.port},127.0.0.1:{lagging.port}"
        url = f"postgresql://worker:{PASSWORD}@{hosts}/postgres?target_session_attrs=read-write"
        daemon = replica(world, url=url)
        until_shown(world, daemon, "following")
        with cluster.down():
            lagging.promote()
            assert eventually(lambda: daemon.logs("halted"))[0]["reason"] == "checkpoint_ahead"


@on_postgres
def test_a_database_that_is_down_at_the_start_is_waited_for(world, cluster):
    world.source.write(5)
    with cluster.down():
        daemon = replica(world)
        eventually(lambda: world.get("/readyz", daemon.port))
        assert [world.get(path, daemon.port)[0] for path in ("/livez", "/readyz")] == [200, 503]
        assert "Connection refused" in refusal(world, "status", code=1)
    world.until_in_step()
    assert daemon.logs("destination_unreachable")
    assert PASSWORD not in daemon.err


@on_postgres
def test_a_halted_daemon_outlives_a_login_that_is_refused_for_a_while(world, cluster):
    world.source.write(5)
    world.once()
    world.destination.lose()
    daemon = replica(world)
    until_shown(world, daemon, "halted")
    cluster.admin("ALTER ROLE worker NOLOGIN")
    try:
        cluster.admin("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'worker'")
        refused = (cluster.folder / "log").read_text().count("not permitted to log in")
        eventually(lambda: (cluster.folder / "log").read_text().count("not permitted to log in") > refused + 1)
        eventually(lambda: daemon.logs("destination_unreachable"))
    finally:
        cluster.admin("ALTER ROLE worker LOGIN")
    eventually(lambda: daemon.logs("destination_reachable"))
    assert states(world, daemon) == {STREAM: "halted"}


@on_postgres
def test_daemons_may_start_on_an_empty_database_at_once(world):
    world.source.write(50)
    daemons = [replica(world) for _ in range(3)]
    world.until_in_step()
    eventually(
        lambda: sorted(states(world, it).get(STREAM, "") for it in daemons) == ["following", "standby", "standby"]
    )
    assert {line["level"] for daemon in daemons for line in daemon.logs()} == {"info"}


@on_postgres
def test_moving_from_sqlite_halts_until_reconciled(world):
    world.source.write(50, "mixed")
    postgres, world.config["destination"] = world.config["destination"], {"url": "mirror.db"}
    world.once()
    world.config["destination"] = postgres
    world.once(code=3)
    assert world.state() == ("halted", "witness_missing")
    world.run("reconcile", "--all-halted", "--apply", "--evidence", "move-to-postgresql")
    world.source.write(50, "mixed")
    world.once()
    world.until_in_step()


@on_postgres
def test_tables_that_a_restore_has_yet_to_fill_are_waited_for(world):
    world.source.write(5, "creates")
    daemon = world.start()
    world.until_in_step()
    schema = world.destination.schema
    admin = world.destination.cluster.admin
    admin(f"CREATE TABLE {schema}.saved AS TABLE {schema}.witness_schema; DELETE FROM {schema}.witness_schema")
    assert "have no data" in refusal(world, "status", code=1)
    eventually(lambda: "have no data" in daemon.err)
    admin(f"INSERT INTO {schema}.witness_schema TABLE {schema}.saved")
    world.source.write(5, "creates")
    world.until_in_step()


@on_postgres
def test_the_planners_statistics_hold_no_part_of_a_record(world):
    world.source.write(20)
    world.run("run", "--once")
    world.destination.rows("ANALYZE witness_records")
    sampled = "SELECT attname FROM pg_stats WHERE schemaname = current_schema() AND tablename = ?"
    columns = {name for (name,) in world.destination.rows(sampled, ["witness_records"])}
    assert "record_id" in columns
    assert not columns & {"record", "text", "more_text", "search_text", "tags", "metadata"}
    assert not world.destination.rows(sampled, ["witness_search"])
