import sys
from collections import Counter
from pathlib import Path

import click

from consumer.cli.jobs import run_job
from consumer.cli.terminal import config_option, json_option, print_json, print_table, say
from consumer.doctor import Check, check_up
from consumer.errors import Misconfigured
from consumer.text import completed

COLOURS = {"failed": "red", "warning": "yellow"}
ROWS_MAX = 40


@click.command()
@config_option
@click.option("--offline", is_flag=True, help="Skip the checks that contact a source or PostgreSQL.")
@json_option
def doctor(path: Path, offline: bool, as_json: bool) -> None:
    """Check the config, keys, servers, clocks and destination, and say how to fix each failure.

    It changes nothing. Exits 1 if a check fails, and 2 if the config itself is at fault.

    A check fails if under 64 MiB is free beside a SQLite mirror, or if QilbeeDB's clock is over 60 seconds from ours.
    It warns of less disk space than 512 MiB or twice the mirror, a clock that is 2 seconds off, a key that expires
    within 14 days, and the problems that `consumer status` shows.

    \b
    Example: consumer doctor --offline
    """
    checks = run_job(lambda network: check_up(path, network, offline=offline))
    failed = {check.check for check in checks if check.result == "failed"}
    if as_json:
        print_json({"ok": not failed, "checks": [check._asdict() for check in checks]})
    else:
        show(checks)
    sys.exit(Misconfigured.exit_code if "config" in failed else 1 if failed else 0)


def show(checks: list[Check]) -> None:
    """Prints the checks. If there are many, it leaves out the checks of single streams that passed."""
    shown = [check for check in checks if len(checks) <= ROWS_MAX or check.result != "ok" or not check.stream]
    rows = [check._replace(message=completed(check.message)) for check in shown]
    print_table(Check._fields, rows, [COLOURS.get(check.result) for check in shown])
    results = Counter(check.result for check in checks)
    say()
    say(f"Passed: {results['ok']}. Warnings: {results['warning']}. Failed: {results['failed']}.")
