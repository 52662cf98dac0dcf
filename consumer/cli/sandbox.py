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
agent_option = click.option(
    "--agent",
    "agent_id",
    metavar="NAME",
    default="clerk",
    help="The QilbeeDB agent. The streams follow clerk, clerk-2 and so on, and any other name is a new scope.",
)


class CannotStart(click.ClickException):
    exit_code = 2


@click.group(invoke_without_command=True, context_settings={"show_default": True})
@directory_option
@click.option(
    "--source",
    type=click.Choice(["qilbeedb", "steamcall", "both"]),
    default="qilbeedb",
    help="The kind of server to imitate.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65534),
    default=7474,
    help="The port to listen on; 0 picks a free one. A second source takes the next port.",
)
@click.option("--records", type=click.IntRange(0), default=1000, help="How many events each stream starts with.")
@click.option("--mix", type=MIXES, default="all", help="The kinds of change to write.")
@click.option("--rate", type=click.FloatRange(0, 1e6), default=0, help="How many writes each source gets a second.")
@click.option(
    "--latency-ms", type=click.FloatRange(0, 1e6), default=0, help="The delay added to each request, in milliseconds."
)
@click.option("--seed", type=int, default=0, help="The random seed for ids, keys and text.")
@click.option("--streams", type=click.IntRange(1), default=1, help="How many QilbeeDB streams to serve.")
@click.option(
    "--ops-listen",
    metavar="HOST:PORT",
    default="127.0.0.1:9464",
    help="The address for metrics and probes, in the config that the sandbox writes.",
)
@click.pass_context
def sandbox(context: click.Context, /, directory: Path | None, **options: Any) -> None:
    """Serve stand-in sources on loopback, to rehearse against.

    The mix `all` writes every kind of change, and `mixed` writes 70% creates, 25% updates and 5% deletes. `hot` updates
    one record, `derived` derives records from one, and `deleted` deletes nine in ten of its records.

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
@click.option("--mix", type=MIXES, help="The kinds of change to write.  [default: the sandbox's own mix]")
@agent_option
@click.option(
    "--source",
    type=click.Choice(["qilbeedb", "steamcall"]),
    help="The source to write to.  [default: each one that is served]",
)
def write(directory: Path | None, **members: Any) -> None:
    """Add COUNT events to a running sandbox."""
    steer(directory, "write", f"Wrote {members['count']:,}", **members)


@sandbox.command()
@click.argument("record_id", metavar="ID")
@directory_option
@agent_option
def delete(directory: Path | None, **members: Any) -> None:
    """Delete a QilbeeDB record from a running sandbox."""
    steer(directory, "delete", "Deleted", **members)


@sandbox.command()
@directory_option
def backup(directory: Path | None) -> None:
    """Back up a running sandbox. This replaces the last backup."""
    steer(directory, "backup", "Backed up")


@sandbox.command()
@directory_option
@click.option("--keep-checkpoints", is_flag=True, help="Restore everything except QilbeeDB's consumer checkpoints.")
def restore(directory: Path | None, keep_checkpoints: bool) -> None:
    """Restore a running sandbox from its backup, and drop every connection."""
    steer(directory, "restore", "Restored", keep_checkpoints=keep_checkpoints)


def steer(directory: Path | None, route: str, done: str, **members: object) -> None:
    """Sends a request to the running sandbox, and prints the positions of its sources afterwards."""
    from consumer.sandbox.host import Remote, SandboxError

    try:
        answer = Remote(directory or click.get_current_context().meta["sandbox.directory"]).call(route, **members)
    except SandboxError as error:
        raise click.ClickException(str(error)) from None
    tips = [f"{source} is at position {tip or 0:,}" for source, tip in answer["tips"].items()]
    click.echo(f"{done}: {', '.join(tips)}.")
