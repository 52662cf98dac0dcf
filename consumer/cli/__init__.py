"""The command line: it parses, calls and prints. A command's module is imported only when it is called."""

import signal
import sys
from importlib import import_module
from typing import Any

import click

from consumer.cli.terminal import log_level_option, print_error, reassurance, tolerant_output
from consumer.errors import ConsumerError

COMMANDS = {
    "run": "Follow the streams, as a daemon or once.",
    "status": "Show each stream's state, and what to do about it.",
    "tail": "Print a stream's puts and removals as they are applied.",
    "diagnose": "Compare a stream's witness with the server, and say what to do.",
    "reconcile": "Preview or apply the repair of a mirror.",
    "put-back": "Write back to the source what a restore lost.",
    "resume": "Clear a halt whose cause is gone.",
    "verify": "Compare a mirror with the server by content.",
    "audit": "Have the server check the links of a stream's journal.",
    "history": "List halts and repairs; export or prune the rows that they kept.",
    "search": "Search a mirror's records.",
    "init": "Write a config from a URL and a key.",
    "discover": "Record the scopes that a group matches, with an administrator's key.",
    "doctor": "Check a set-up, and say how to fix it.",
    "runbook": "Print what to do for a halt, a block or an alert.",
    "activate": "Start a stream's journal, with a writer's key.",
    "drop": "Retire a stream, and delete its rows.",
    "erase": "Remove the remains of deleted text from the mirror's files now.",
    "outbox": "Inspect and retry deliveries to webhooks and sinks.",
    "backfill": "Send a whole mirror again, to a webhook, a sink or the handler.",
    "detach": "Retire a stream's handler, webhook or sink.",
    "move": "Move the mirror between SQLite and PostgreSQL.",
    "demo": "Watch a restore being caught and repaired.",
    "sandbox": "Serve the stand-in servers, to rehearse against.",
}


class Commands(click.Group):
    """Imports each command only when it is called, which keeps `--help` quick, and prints its errors."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        if cmd_name == "run":  # These serve until the daemon sets its own handlers. PID 1 has no default ones.
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        # httpx would load its own command line, with rich and pygments: 35 ms and 5 MB that we never use.
        sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
        name = cmd_name.replace("-", "_")
        command: click.Command = getattr(import_module(f"consumer.cli.{name}"), name)
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with tolerant_output():  # `--help` prints from here.
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with tolerant_output():
            try:
                return super().invoke(ctx)
            except ConsumerError as error:
                print_error(f"{error.about('')}{reassurance(error)}")
                ctx.exit(error.exit_code)
            except KeyboardInterrupt:
                print_error("Interrupted. Nothing is lost: run the same command again to finish.")
                ctx.exit(1)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="witness-consumer")
@click.option("--config", metavar="FILE", help="The config file. This option may also follow the command.")
@log_level_option
@click.pass_context
def main(ctx: click.Context, config: str | None) -> None:
    """Keep a mirror provably in step with a change feed, and halt when its history diverges.

    Exit codes: 0 fine, 1 failed or drift found, 2 usage or configuration, 3 halted, 4 blocked.
    """
    ctx.obj = config
