import shlex

import click

from consumer.errors import Misconfigured
from consumer.ops import page as pages


@click.command()
@click.argument("section", required=False)
@click.option("--stream", metavar="NAME", help="Name this stream in the commands, in place of STREAM.")
def runbook(section: str | None, stream: str | None) -> None:
    """Print the runbook, or one section of it. This needs no config.

    SECTION is the reason for a halt or a block, or the name of an alert.

    \b
    Example: consumer runbook history_incompatible --stream search-cache
    """
    text = pages.text(stream and shlex.quote(stream))
    if section is None:
        return click.echo(text.rstrip())
    sections = pages.sections(text)
    if (name := pages.anchor(section)) not in sections:
        raise Misconfigured(f"The runbook has no section {section!r}. It has: {', '.join(sections)}.")
    click.echo(sections[name].rstrip())
