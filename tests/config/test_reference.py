"""The configuration page says what the code does."""

import re

import pytest

from consumer.app import daemon
from consumer.base import files, runtime
from consumer.config import CONFIG_BYTES_MAX, load, settings
from consumer.net import http, listener
from consumer.sources.qilbeedb import api as guest
from consumer.sources.qilbeedb import feed
from consumer.sources.qilbeedb.settings import QilbeeGroup, QilbeeStream, Scope, ScopeGlobs
from consumer.sources.steamcall import deliveries, sse
from consumer.sources.steamcall.settings import SteamCallStream
from tests import manual

PAGE = (manual.DOCS / "configuration.md").read_text()
STREAM, CONNECTION = "`[streams.NAME]`", "Connection settings"
HEADINGS = {
    settings.DestinationSettings: ["`[destination]`"],
    settings.Ops: ["`[ops]`"],
    settings.Receiver: ["`[receiver]`"],
    Scope: ["QilbeeDB streams"],
    ScopeGlobs: ["`[groups.NAME]`"],
    QilbeeStream: [STREAM, "QilbeeDB streams", CONNECTION],
    QilbeeGroup: [STREAM, "QilbeeDB streams", "`[groups.NAME]`", CONNECTION],
    SteamCallStream: [STREAM, "SteamCall streams", CONNECTION],
    settings.SinkSettings: ["`[sinks.NAME]`"],
    settings.WebhookSettings: ["`[webhooks.NAME]`", CONNECTION],
}


def documented(heading):
    section = PAGE.partition(f"# {heading}\n")[2].partition("\n#")[0]
    return re.findall(r"(?m)^- `(\w+)`", section)


def test_the_generated_lists_are_current():
    assert manual.regenerated(PAGE) == PAGE, "run `make docs`"


@pytest.mark.parametrize("section", HEADINGS)
def test_every_setting_is_described(section):
    listed = {name for heading in HEADINGS[section] for name in documented(heading)}
    assert {field.alias or name for name, field in section.model_fields.items()} <= listed


def test_every_section_has_a_heading():
    assert set(re.findall(r"(?m)^## `\[(\w+)", PAGE)) == set(settings.Config.model_fields)


def test_the_pages_example_loads(tmp_path):
    (tmp_path / "config.toml").write_text(re.search(r"(?s)```toml\n(.*?)```", PAGE)[1])
    streams = load(tmp_path / "config.toml").streams.values()
    assert [(it.scope.project_id, it.scope.agent_id) for it in streams] == [("shop", "clerk"), ("shop", "porter")]


def test_the_limits_are_the_codes_figures():
    page = " ".join(PAGE.split())
    rows = [
        f"The config | {CONFIG_BYTES_MAX >> 20} MiB",
        f"Members of one group | {settings.MEMBERS_MAX:,}",
        f"URL file | {files.SECRET_BYTES_MAX >> 10} KiB",
        f"{http.RESPONSE_BYTES_MAX >> 20} MiB",
        f"event stream | {sse.CHARACTERS_MAX:,} characters",
        f"{runtime.RETRY_AFTER_SECONDS_MAX} s if `Retry-After`",
        f"{runtime.LONGEST_SECONDS} s apart",
        f"{listener.HEAD_BYTES_MAX >> 10} KiB of headers",
        f"{deliveries.BODY_BYTES_MAX >> 10} KiB on the receiver",
        f"{listener.PEER_SECONDS} s to send",
        f"{listener.CONNECTIONS_MAX} connections",
        f"{guest.IDLE_POLLS_PER_SECOND} polls a second",
        f"{feed.HELD_BYTES_MAX >> 20} MiB of unwritten",
        f"{daemon.ONCE_PATIENCE_SECONDS} s without progress",
        f"{daemon.EXIT_SECONDS} s of SIGTERM",
    ]
    assert [row for row in rows if row not in page] == []
