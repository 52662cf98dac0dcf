"""The command line. Each command's module is imported only when it is called."""

from importlib import import_module

import click

COMMANDS = {"sandbox": "sandbox"}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"consumer.cli.{COMMANDS[cmd_name]}"), cmd_name)
        return command


@click.group(cls=Commands)
def main() -> None:
    """Keep a mirror provably in step with a change feed."""
