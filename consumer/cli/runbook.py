import click

from consumer.errors import Misconfigured
from consumer.ops import runbook as pages


@click.command()
@click.argument("section", required=False)
def runbook(section: str | None) -> None:
    """Print the runbook, or its section for one reason or alert. It needs no config.

    \b
    Example: consumer runbook history_incompatible
    """
    if section is None:
        return click.echo(pages.text().rstrip())
    sections = pages.sections()
    if (name := pages.anchor(section)) not in sections:
        raise Misconfigured(f"The runbook has no section {section!r}. It has: {', '.join(sections)}.")
    click.echo(sections[name].rstrip())
