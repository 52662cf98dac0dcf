from functools import partial
from pathlib import Path
from typing import Any

import click

from consumer.app.members import load
from consumer.base.globs import is_glob
from consumer.cli import many
from consumer.cli.erasure import show_text_option
from consumer.cli.jobs import NotApplicable, network_on, on_stream, require_begun
from consumer.cli.options import config_option, json_option, stream_argument
from consumer.cli.output import print_json, say
from consumer.cli.selection import selected
from consumer.config import Config
from consumer.delivery.commands import HANDLER, backfill_handler, backfill_target
from consumer.delivery.target import RECORDS
from consumer.delivery.targets import target_of
from consumer.engine.stream import Stream


@click.command()
@stream_argument
@click.option("--to", "to", metavar="NAME", required=True, help="A webhook's or a sink's name, or \"handler\".")
@click.option("--restart", is_flag=True, help="Start from the first record, even if an earlier run was cut short.")
@config_option
@json_option
@show_text_option
def backfill(name: str, to: str, restart: bool, path: Path, as_json: bool) -> None:
    """Send every record of a mirror again, to a webhook, a sink or the handler. A new one needs no backfill.

    It is safe beside a running worker. If it is interrupted, the worker or the same command carries on.

    \b
    Example: consumer backfill search-cache --to indexer
    """
    config = load(path)

    async def job(stream: Stream) -> dict[str, Any]:
        require_known(config, stream.name, to)
        if is_glob(name):
            require_begun(await stream.stored(), "send")
        if to in config.targets:
            network = network_on(stream.destination.runtime)
            target = network.shared(to, partial(target_of, config, to, network))
            done = await backfill_target(stream, target, restart=restart)
        else:
            done = await backfill_handler(stream, restart=restart)
        return {"stream": stream.name, "to": to, **done}

    if is_glob(name):
        outcome = many.on_each(config, selected(config.streams, name), job, "Sending", access="write")
        records, waiting = outcome.total("records"), outcome.total("waiting")
        total = f"{'Sending' if waiting else 'Sent'} {records:,} records of {many.counted(outcome)} to {to}."
        step = f"{waiting:,} still wait for a worker to deliver them, so watch `consumer outbox`" if waiting else None
        many.report(name, outcome, many.fields("records", "resumed_after", "waiting"), total, step, as_json=as_json)
    require_known(config, name, to)
    done = on_stream(config, name, job, access="write", label=f"Sending {name} to {to}")
    if as_json:
        return print_json(done)
    earlier = f", after the {done['resumed_after']:,} of an earlier run" if done["resumed_after"] else ""
    say(f"{'Sending' if done['waiting'] else 'Sent'} {done['records']:,} records of {name} to {to}{earlier}.")
    if done["waiting"]:
        say(f"{done['waiting']:,} still wait for `consumer run` to deliver them. Watch with `consumer outbox`.")


def require_known(config: Config, stream: str, name: str) -> None:
    """A target that is called "handler" comes before the handler."""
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
