"""The settings and limits pages say what the code does."""

import json
import re
from pathlib import Path

import pytest

from consumer.app import daemon
from consumer.base import backoff, secrets
from consumer.config import load, loading, members, settings
from consumer.net import http, listener
from consumer.sources.qilbeedb import budget as guest
from consumer.sources.qilbeedb import window
from consumer.sources.qilbeedb.settings import QilbeeStream, Scope, ScopeGlobs
from consumer.sources.steamcall import deliveries, sse
from consumer.sources.steamcall.settings import SteamCallStream

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "configuration.md").read_text()
STREAM, CONNECTION = "`[streams.NAME]`", "Connection settings"
HEADINGS = {
    settings.DestinationSettings: ["`[destination]`"],
    settings.Ops: ["`[ops]`"],
    settings.Receiver: ["`[receiver]`"],
    Scope: ["QilbeeDB scopes"],
    ScopeGlobs: ["Group scopes"],
    QilbeeStream: [STREAM, "QilbeeDB streams", CONNECTION],
    SteamCallStream: [STREAM, "SteamCall streams", CONNECTION],
    settings.SinkSettings: ["`[sinks.NAME]`"],
    settings.WebhookSettings: ["`[webhooks.NAME]`", CONNECTION],
}


def documented(heading):
    section = PAGE.partition(f"# {heading}\n")[2].partition("\n#")[0]
    return dict(re.findall(r"(?m)^\| `(\w+)` \| (.+?) \|", section))


def default_of(name, field):
    if field.is_required():
        return "the stream's name" if name == "consumer_id" else "required"
    return "none" if field.default is None else f"`{json.dumps(field.default)}`"


@pytest.mark.parametrize("section", HEADINGS)
def test_every_setting_is_listed_with_its_default(section):
    listed = {name: default for heading in HEADINGS[section] for name, default in documented(heading).items()}
    assert listed == {field.alias or name: default_of(name, field) for name, field in section.model_fields.items()}


def test_every_section_has_a_heading():
    assert set(re.findall(r"(?m)^## `\[(\w+)", PAGE)) == set(settings.Config.model_fields)


def test_the_pages_example_loads(tmp_path):
    (tmp_path / "config.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", PAGE)[1])
    streams = load(tmp_path / "config.toml").streams.values()
    assert [(it.scope.project_id, it.scope.agent_id) for it in streams] == [("shop", "clerk"), ("shop", "porter")]


def test_the_limits_page_gives_the_codes_figures():
    page = (DOCS / "limits.md").read_text()
    rows = [
        f"The config | {loading.CONFIG_BYTES_MAX >> 20} MiB",
        f"Members of one group | {members.MEMBERS_MAX:,}",
        f"URL file | {secrets.SECRET_BYTES_MAX >> 10} KiB",
        f"{http.RESPONSE_BYTES_MAX >> 20} MiB",
        f"event stream | {sse.CHARACTERS_MAX:,} characters",
        f"`Retry-After` | {backoff.RETRY_AFTER_SECONDS_MAX} s",
        f"between retries | {backoff.LONGEST_SECONDS} s",
        f"line and headers | {listener.HEAD_BYTES_MAX >> 10} KiB",
        f"{deliveries.BODY_BYTES_MAX >> 10} KiB on the receiver",
        f"send a request | {listener.PEER_SECONDS} s",
        f"Open connections | {listener.CONNECTIONS_MAX} on",
        f"Idle polls | {guest.IDLE_POLLS_PER_SECOND} a second",
        f"not yet applied | {window.PAGES_AHEAD_MAX} for",
        f"no progress | {daemon.ONCE_PATIENCE_SECONDS} s",
        f"after SIGTERM | {daemon.EXIT_SECONDS} s",
    ]
    assert [row for row in rows if row not in page] == []
