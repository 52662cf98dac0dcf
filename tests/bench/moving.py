"""Moving a large mirror each way, against a first load into the same database."""

from tests.bench.fleets import postgres
from tests.bench.migrating import RECORDS
from tests.bench.rig import Rig, report


def move():
    with postgres() as (schema, destination), Rig(blank=True, destination=destination) as rig:
        rig.write(RECORDS, "creates")
        in_postgres = rig.config.read_text()
        loads = {"PostgreSQL": rig.once().until("loaded")}
        moves = {"SQLite": rig.command("move", "--to", "mirror.db")}
        rig.check()
        schema.lose()
        rig.config.write_text(in_postgres.replace(destination, 'url = "mirror.db"'))
        moves["PostgreSQL"] = rig.command("move", "--to", schema.url, "--schema", schema.schema)
        rig.config.write_text(in_postgres.replace(destination, 'url = "loaded.db"') + 'consumer_id = "second"\n')
        loads["SQLite"] = rig.once().until("loaded")
    for name, run in moves.items():
        note = f"{run.seconds:.0f} s against {loads[name]:.0f} s; {run.cost()}"
        report(f"Moving {RECORDS:,} to {name}", f"{run.seconds / loads[name]:.2f}x the load", note)
