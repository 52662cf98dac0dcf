"""What a reload cannot take up, so that the worker can say that it needs a restart."""

import contextlib
import os
import sys

from consumer.config import Config


class RestartWatch:
    """Its methods read files."""

    def __init__(self, config: Config) -> None:
        self._config, self._url = config, config.destination_url()
        self._imported: dict[str, object] = {}
        self.changed_modules(config)

    def changes(self, config: Config) -> list[str]:
        found = [f"[{name}]" for name in ("destination", "ops") if getattr(config, name) != getattr(self._config, name)]
        if "[destination]" not in found and config.destination_url() != self._url:
            found.append(str(config.destination.url_file))
        return found + self.changed_modules(config)

    def changed_modules(self, config: Config) -> list[str]:
        """Among the packages of handlers and sinks, and whatever else was imported from the config's folder."""
        named = [it.handler for it in (*config.streams.values(), *config.groups.values())]
        named += [it.sink for it in config.sinks.values()]
        packages = {name.partition(":")[0].partition(".")[0] for name in named if name}
        changed = []
        for name, module in list(sys.modules.items()) if packages else ():
            path = getattr(module, "__file__", None) or ""
            if path and (name.partition(".")[0] in packages or os.path.dirname(path) == str(config.folder)):
                content = None
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    content = hash(file.read())
                if self._imported.setdefault(path, content) != content:
                    changed.append(path)
        return changed
