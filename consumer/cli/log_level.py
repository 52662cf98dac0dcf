"""The option that `consumer` and `consumer run` share."""

import click


def use_level(ctx: click.Context, _: click.Parameter, name: str | None) -> None:
    if name:  # imported only now, to keep `--help` quick
        import logging

        from consumer.base import logs

        logs.choose(logging.getLevelNamesMapping()[name.upper()])


log_level_option = click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    callback=use_level,
    expose_value=False,
    help="debug adds each request and page, with no record's text.",
)
