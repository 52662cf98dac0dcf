"""The checks of a group itself. Its members are checked as streams."""

from consumer.app.discovery import check_group
from consumer.config import Config
from consumer.doctor.results import Results
from consumer.errors import Blocked, Misconfigured
from consumer.net.network import Network
from consumer.sources import registry


async def check(results: Results, config: Config, name: str, network: Network, *, offline: bool) -> None:
    group, count = config.groups[name], sum(it.group == name for it in config.members.values())
    with results.checking("group"):
        check_group(config, name, network)
        directory = registry.descriptor(group.source).directory(group, network)
        if offline or directory is None:
            return results.passed("group", f"The files that {name} names can be used.")
        try:
            granted = await directory.granted()
        except Blocked as blocked:  # the usual advice is about a stream
            raise Misconfigured(f"{blocked.message} Correct the key, or [groups.{name}].") from None
        if count or any(map(group.matches, granted or ())):
            results.passed("group", f"The server accepts the key of {name}. Members so far: {count:,}.")
        elif granted is None:
            results.warn("group", f"{name} has no member yet. Find them with `consumer discover --key-file admin.key`.")
        else:
            results.warn("group", f"No grant of its key matches {name}. Check groups.{name}.scopes, or grant it one.")
