from functools import partial
from pathlib import Path
from typing import Any

import click

from consumer.app import load
from consumer.base.selection import is_glob
from consumer.cli import jobs
from consumer.cli.jobs import NotApplicable, network_on
from consumer.cli.terminal import config_option, json_option, say, show_text_option, stream_argument
from consumer.config import Config
from consumer.delivery.commands import HANDLER, backfill_handler, backfill_target
from consumer.delivery.dispatcher import target_of
from consumer.delivery.plan import RECORDS
from consumer.engine.stream import Stream


@click.command()
@stream_argument
@click.option("--to", "to", metavar="NAME", required=True, help="The name of a webhook or sink, or `handler`.")
@click.option("--restart", is_flag=True, help="Start from the first record, even if an earlier run was interrupted.")
@config_option
@json_option
@show_text_option
def backfill(name: str, to: str, restart: bool, path: Path, as_json: bool) -> None:
    """Send every record of a mirror again, to a webhook, a sink or the handler.

    STREAM is a name or a glob. A newly added webhook, sink or handler needs no backfill. This is safe beside a running
    worker. If it is interrupted, the worker or the same command finishes the job.

    If no worker is running, the command makes the deliveries itself. It refuses a stream that is halted or has not
    loaded.

    \b
    Example: consumer backfill search-cache --to indexer
    """
    config = load(path)

    async def job(stream: Stream) -> dict[str, Any]:
        require_known(config, stream.name, to)
        if to in config.targets:
            network = network_on(stream.destination.runtime)
            target = network.shared(to, partial(target_of, config, to, network))
            done = await backfill_target(stream, target, restart=restart)
        else:
            done = await backfill_handler(stream, restart=restart)
        return {"stream": stream.name, "to": to, **done}

    if not is_glob(name):  # A misspelt target is named even if there is no mirror yet.
        require_known(config, name, to)
    outcome = jobs.on_each(config, name, job, "Sending", access="write", loaded_only=True)
    records, waiting = outcome.total("records"), outcome.total("waiting")
    total = f"{'Sending' if waiting else 'Sent'} {records:,} records of {jobs.counted(outcome)} to {to}."
    step = f"{waiting:,} still wait for a worker to deliver them, so watch `consumer outbox`" if waiting else None
    columns = jobs.fields("records", "resumed_after", "waiting")
    jobs.report(name, outcome, columns, total, step, as_json=as_json, show=show)


def show(done: jobs.Result) -> None:
    earlier = f", after the {done['resumed_after']:,} of an earlier run" if done["resumed_after"] else ""
    verb = "Sending" if done["waiting"] else "Sent"
    say(f"{verb} {done['records']:,} records of {done['stream']} to {done['to']}{earlier}.")
    if done["waiting"]:
        say(f"{done['waiting']:,} still wait for `consumer run` to deliver them. Watch with `consumer outbox`.")


def require_known(config: Config, stream: str, name: str) -> None:
    """Raises unless the stream's records go to a webhook, sink or handler of this name.

    A webhook or sink called "handler" wins over the handler.
    """
    targets, handler = config.targets_of(stream), config.stream(stream).handler
    if name in targets:
        if not targets[name].takes(RECORDS):
            raise NotApplicable(f"Webhook {name} takes no records. Add {RECORDS!r} to its types.")
    elif name in config.targets:
        kind = config.kind_of(name)
        raise NotApplicable(f"{kind.title()} {name} does not take {stream}. Name the stream in {kind}s.{name}.streams.")
    elif not (handler and name in (HANDLER, handler)):
        known = ", ".join([*targets, *([HANDLER] if handler else [])]) or "none"
        raise NotApplicable(f"{stream} has no webhook, sink or handler called {name!r}. It has: {known}.")
