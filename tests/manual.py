"""Generates the manual's references from the commands' help and the settings' descriptions. Run it with `make docs`.

A page marks each generated part with a comment such as `<!--command:run-->` or `<!--settings:Ops-->`. This script
replaces the paragraph that follows the comment, and leaves the rest of the page alone.
"""

import inspect
import json
import re
from importlib import import_module
from pathlib import Path

import click

from consumer.config import settings
from consumer.sources.qilbeedb import settings as qilbeedb
from consumer.sources.steamcall import settings as steamcall

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [DOCS / "commands.md", DOCS / "configuration.md"]
GENERATED = re.compile(r"^<!--(command|settings):([\w-]+)-->\n(?:.+\n)*", re.MULTILINE)
SETTINGS_CLASSES = vars(settings) | vars(qilbeedb) | vars(steamcall)


def command_named(name):
    name = name.replace("-", "_")
    return getattr(import_module(f"consumer.cli.{name}"), name)


def usage_of(parameter):
    choices = "|".join(getattr(parameter.type, "choices", ()))
    if isinstance(parameter, click.Argument):
        text = parameter.metavar or choices or parameter.name.upper()
    elif parameter.is_flag:
        text = parameter.opts[0]
    else:
        fallback = "PATH" if parameter.type.name.lower() == "path" else "N"
        text = f"{parameter.opts[0]} {parameter.metavar or choices or fallback}"
    return text if parameter.required or text.startswith("[") else f"[{text}]"


def command_reference(name, command):
    """Returns the command's usage and the first paragraph of its help, and then the same for its subcommands."""
    parameters = sorted(command.params, key=lambda it: isinstance(it, click.Option))
    usage = " ".join(["consumer", name, *(usage_of(it) for it in parameters if "--config" not in it.opts)])
    summary = " ".join(inspect.cleandoc(command.help).partition("\n\n")[0].split())
    subcommands = [command_reference(f"{name} {key}", it) for key, it in getattr(command, "commands", {}).items()]
    return "<br>\n".join([f"`{usage}`<br>\n{summary}", *subcommands])


def setting_reference(name, field):
    notes = []
    if name == "consumer_id":  # The loader fills this one in.
        notes.append("default: the stream's name")
    elif field.is_required():
        notes.append("required")
    elif field.default not in (None, {}):
        notes.append(f"`{json.dumps(field.default)}`")
    bounds = {kind: getattr(it, kind) for it in field.metadata for kind in ("ge", "le") if hasattr(it, kind)}
    if "le" in bounds:
        notes.append(f"{bounds['ge']:,} to {bounds['le']:,}" if "ge" in bounds else f"at most {bounds['le']:,}")
    brackets = f" ({', '.join(notes)})" if notes else ""
    return f"- `{field.alias or name}`{brackets}: {field.description}"


def settings_reference(section):
    """Lists the described settings that the class itself declares. Those that it inherits have their own list."""
    own = inspect.get_annotations(section)
    fields = {name: it for name, it in section.model_fields.items() if name in own and it.description}
    return "\n".join(setting_reference(name, field) for name, field in fields.items())


def regenerated(text):
    def replace(found):
        kind, name = found.groups()
        if kind == "command":
            reference = command_reference(name, command_named(name))
        else:
            reference = settings_reference(SETTINGS_CLASSES[name])
        return f"<!--{kind}:{name}-->\n{reference}\n"

    return GENERATED.sub(replace, text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerated(page.read_text()))
