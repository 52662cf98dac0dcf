"""`consumer sandbox`: serve the stand-ins, and steer the ones that are running."""

from pathlib import Path
from typing import Any

import click

MIXES = click.Choice(["all", "creates", "mixed", "hot", "derived", "deleted"])
directory_option = click.option(
    "--dir",
    "directory",
    type=click.Path(path_type=Path),
    help="The sandbox's directory, for its config and keys.  [default: sandbox]",
)


class CannotStart(click.ClickException):
    exit_code = 2


@click.group(invoke_without_command=True, context_settings={"show_default": True})
@directory_option
@click.option("--source", type=click.Choice(["qilbeedb", "steamcall", "both"]), default="qilbeedb")
@click.option(
    "--port", type=click.IntRange(0, 65534), default=7474, help="0 picks one. A second source takes the next."
)
@click.option("--records", type=click.IntRange(0), default=1000, help="Events in each stream at the start.")
@click.option("--mix", type=MIXES, default="all", help="The kinds of change to write.")
@click.option("--rate", type=click.FloatRange(0, 1e6), default=0, help="Writes a second, to each source.")
@click.option("--latency-ms", type=click.FloatRange(0, 1e6), default=0, help="The round trip of each request.")
@click.option("--seed", type=int, default=0, help="Decides ids, keys and text.")
@click.option("--streams", type=click.IntRange(1), default=1, help="How many QilbeeDB streams.")
@click.option("--ops-listen", metavar="HOST:PORT", default="127.0.0.1:9464", help="Goes into the config.")
@click.pass_context
def sandbox(context: click.Context, /, directory: Path | None, **options: Any) -> None:
    """Serve stand-in sources on loopback, to rehearse against.

    \b
    Example: consumer sandbox --source both --rate 10
    """
    context.meta["sandbox.directory"] = directory = directory or Path("sandbox")
    if context.invoked_subcommand:
        return
    from consumer.sandbox.host import Options, SandboxError, serve

    try:
        serve(Options(directory, **options), click.echo)
    except SandboxError as error:
        raise CannotStart(str(error)) from None


@sandbox.command()
@click.argument("count", type=click.IntRange(1))
@directory_option
@click.option("--mix", type=MIXES, help="By default, the sandbox's own.")
@click.option("--agent", "agent_id", default="clerk", help="Whose QilbeeDB partition to write to.")
@click.option("--source", type=click.Choice(["qilbeedb", "steamcall"]), help="By default, each one served.")
def write(directory: Path | None, **members: Any) -> None:
    """Add COUNT events."""
    steer(directory, "write", f"Wrote {members['count']:,}", **members)


@sandbox.command()
@directory_option
def backup(directory: Path | None) -> None:
    """Take a backup, in place of the last one."""
    steer(directory, "backup", "Backed up")


@sandbox.command()
@directory_option
@click.option("--keep-checkpoints", is_flag=True, help="Restore all but QilbeeDB's consumer checkpoints.")
def restore(directory: Path | None, keep_checkpoints: bool) -> None:
    """Go back to the backup, and drop every connection."""
    steer(directory, "restore", "Restored", keep_checkpoints=keep_checkpoints)


def steer(directory: Path | None, route: str, done: str, **members: object) -> None:
    from consumer.sandbox.host import Remote, SandboxError

    try:
        answer = Remote(directory or click.get_current_context().meta["sandbox.directory"]).call(route, **members)
    except SandboxError as error:
        raise click.ClickException(str(error)) from None
    tips = [f"{source} is at position {tip or 0:,}" for source, tip in answer["tips"].items()]
    click.echo(f"{done}: {', '.join(tips)}.")
