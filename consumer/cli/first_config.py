"""Writes a first config from what a server says of a key. The key itself stays where it is."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from consumer.app import assembly
from consumer.base.secrets import Key
from consumer.config.settings import BaseStream, QilbeeStream, Section, SteamCallStream
from consumer.errors import Blocked, Misconfigured
from consumer.net.network import Network
from consumer.ports import ResumePoint
from consumer.sources.qilbeedb import setup
from consumer.sources.qilbeedb.api import Api
from consumer.store.words import folded

S = TypeVar("S", bound=Section)
NAME_CHARACTERS_MAX = 100
Table = dict[str, Any]


async def qilbee_streams(network: Network, reach: Table, asked: Mapping[str, str | None]) -> dict[str, Table]:
    """One stream for each of the key's scopes. `reach` holds the settings that lead to the server."""
    remote = checked(BaseStream, {"api_key_env": QilbeeStream.model_fields["api_key_env"].default} | reach)
    key, endpoint = Key(remote.api_key_file, remote.api_key_env), remote.endpoint()
    credential = await setup.credential_of(Api(network, endpoint, key))
    if lacks := setup.lacking(credential, setup.TO_FOLLOW):
        raise Blocked("unauthorized", f"The key lacks {lacks}.")
    owner = {"tenant_id": credential.tenant_id, "subject_id": credential.spec.subject_id}
    streams: dict[str, Table] = {}
    for scope in setup.scopes_of(credential.spec, asked):
        name = unused_name(scope, streams)
        streams[name] = {"source": "qilbeedb", **reach, "url": remote.url, **owner, "scope": scope}
        checked(QilbeeStream, streams[name] | {"consumer_id": name})
    if not streams:
        raise Misconfigured(
            "The key has no such scope. Check --project, --agent, --mission and --visibility, or have it granted one."
        )
    return streams


async def steamcall_streams(network: Network, reach: Table, asked: Mapping[str, str | None]) -> dict[str, Table]:
    """SteamCall has no identity route, so the Project is named, and one read shows that the key is its own."""
    if {field for field, value in asked.items() if value is not None} != {"project_id"}:
        raise Misconfigured("For SteamCall give --project prj_..., and none of --agent, --mission and --visibility.")
    stream = {"source": "steamcall", **reach, "project_id": asked["project_id"]}
    settings = checked(SteamCallStream, stream)
    await assembly.source_of(settings, network).check(ResumePoint(None, None))
    return {"inventory": stream | {"url": settings.url}}


def checked(section: type[S], settings: Table) -> S:
    try:
        return section.model_validate(settings)
    except ValidationError as error:
        mistake = error.errors()[0]
        said = mistake["msg"].removeprefix("Value error, ").replace("set allow_plain_http = true", "--allow-plain-http")
        raise Misconfigured(f"The {'.'.join(map(str, mistake['loc'])) or 'URL'} {said}. Nothing was written.") from None


def unused_name(scope: Mapping[str, str | None], taken: Mapping[str, object]) -> str:
    parts = [
        scope["project_id"],
        scope["agent_id"],
        scope["mission_id"],
        scope["visibility"] == "private" and "private",
    ]
    words = re.findall("[a-z0-9]+", folded(" ".join(part for part in parts if part)))
    name = stem = "-".join(words)[:NAME_CHARACTERS_MAX] or "memories"
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    return name


def as_toml(destination: str, streams: Mapping[str, Table], folder: Path) -> str:
    """For a config in `folder`, from which its relative paths start."""

    def value(it: Any) -> str:
        if isinstance(it, dict):
            return f"{{ {', '.join(pairs(it))} }}"
        if isinstance(it, Path):  # not resolved: a mounted secret is a link whose target changes
            whole = it.expanduser().absolute()
            return value(str(whole.relative_to(folder) if whole.is_relative_to(folder) else whole))
        # TOML's escapes are JSON's, except that it takes no surrogate pair, and no bare DEL.
        return json.dumps(it, ensure_ascii=False).replace("\x7f", "\\u007f")

    def pairs(table: Table) -> list[str]:
        return [f"{name} = {value(it)}" for name, it in table.items() if it is not None]

    lines = ["# Written by `consumer init`. config.example.toml shows every setting.", "", "[destination]"]
    lines += pairs({"url": destination})
    for name, stream in streams.items():
        lines += ["", f"[streams.{value(name) if '.' in name else name}]", *pairs(stream)]
    return "\n".join([*lines, ""])
