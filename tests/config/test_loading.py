"""Configs and key files as people really save them, and the environment over them."""

import os
import re
from pathlib import Path

import pytest

from consumer.base.files import Key
from consumer.config import load
from consumer.errors import Misconfigured

EXAMPLE = (Path(__file__).parents[2] / "config.example.toml").read_text()
SECRET = "hunter2"


@pytest.fixture
def loads(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("CONSUMER_")]:
        monkeypatch.delenv(name)

    def loads(text=EXAMPLE, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"CONSUMER_{name}", value)
        (tmp_path / "config.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(tmp_path / "config.toml")

    return loads


def test_the_example_loads_and_its_paths_start_at_the_file(loads, tmp_path):
    config = loads()
    stream = config.stream("search-cache")
    assert (stream.consumer_id, stream.api_key_file) == ("search-cache", tmp_path / "api.key")
    assert config.destination_url() == str(tmp_path / "mirror.db")


def test_the_example_loads_with_its_commented_settings_and_they_show_the_defaults(loads):
    whole = loads(re.sub(r"(?m)^# (?!url_file)(?=\[|\w+ = )", "", EXAMPLE))
    examples = {"url", "listen", "consumer_id"}
    for section in (whole.ops, *whole.streams.values(), *whole.webhooks.values()):
        for name, field in type(section).model_fields.items():
            if not field.is_required() and field.default is not None and name not in examples:
                assert getattr(section, name) == field.default, name
    assert list(whole.streams) == ["search-cache", "inventory"] and list(whole.webhooks) == ["indexer"]


def test_a_config_saved_on_windows_means_the_same(loads):
    assert loads("\ufeff" + EXAMPLE.replace("\n", "\r\n")) == loads()


def test_the_environment_overrides_the_file(loads):
    config = loads(
        OPS__LISTEN="127.0.0.1:1",
        STREAMS__SEARCH_CACHE__PAGE_SIZE="7",
        STREAMS__SEARCH_CACHE__TENANT_ID="2024",
        STREAMS__SEARCH_CACHE__SCOPE__AGENT_ID="007",
    )
    stream = config.stream("search-cache")
    assert (config.ops.listen, stream.page_size, stream.tenant_id) == ("127.0.0.1:1", 7, "2024")
    assert (stream.scope.project_id, stream.scope.agent_id) == ("shop", "007")


def test_an_override_replaces_the_files_alternative_to_it(loads, tmp_path):
    (tmp_path / "database.url").write_text("postgresql://worker@127.0.0.1/mirror\n")
    config = loads(DESTINATION__URL_FILE="database.url", STREAMS__SEARCH_CACHE__API_KEY_ENV="MY_KEY")
    assert config.destination_url() == "postgresql://worker@127.0.0.1/mirror"
    assert config.stream("search-cache").api_key_file is None


def test_variables_that_kubernetes_injects_are_ignored(loads):
    plain = loads()
    assert loads(PORT="tcp://10.0.0.1:9464", SERVICE_HOST="10.0.0.1", OPS_PORT="tcp://x", STREAMS="a,b") == plain


def test_streams_inherit_their_sources_defaults(loads):
    config = loads(
        EXAMPLE.replace('api_key_file = "api.key"', 'api_key_env = "MY_KEY"\npage_size = 9')
        + '[defaults.qilbeedb]\napi_key_file = "shared.key"\npage_size = 5\npoll_seconds = 7\nscope.mission_id = "m"'
    )
    stream = config.stream("search-cache")
    assert (stream.page_size, stream.poll_seconds, stream.scope.mission_id, stream.api_key_file) == (9, 7, "m", None)


@pytest.mark.parametrize("name", ["OPS__LISTN", "OSP__LISTEN", "STREAMS__SERCH_CACHE__PAGE_SIZE", "OPS__LISTEN"])
def test_a_variable_that_is_wrong_is_named(loads, name):
    with pytest.raises(Misconfigured, match=f"CONSUMER_{name}") as refusal:
        loads(**{name: SECRET})
    assert SECRET not in refusal.value.message


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("tenant_id", "tenant", "Did you mean tenant_id?"),
        ("[streams.", "[stream.", "Did you mean streams?"),
        ("[streams.", "[sink.", "Did you mean sinks?"),
        ("[streams.", '[sinks.cache]\nsink = "a:B"\nstreams = "search-cache"\n[streams.', "streams must be a list"),
        ('subject_id = "search-service"', "", "streams.search-cache.subject_id is missing"),
        ('"qilbeedb"', '"qilbee"', 'must be "qilbeedb" or "steamcall"'),
        ('url = "mirror.db"', 'url =\xa0"mirror.db"', "holds a no-break space"),
        ('"acme"', "\u201cacme\u201d", "holds a left double quotation mark"),
        ('"shared"', '"public"', "scope.visibility"),
        ("# page_size = 256", "page_size = 0", "page_size"),
        ("# poll_seconds = 1 ", "poll_seconds = nan ", "poll_seconds"),
        ("# page_size = 256", 'listen = "x"', "does not belong in that section"),
        ("# page_size = 256", f'api_key = "{SECRET}"', "api_key_file"),
        ("# page_size = 256", f'api_key_env = "qdb1_{SECRET}"', "not the key"),
        ("# page_size = 256", f'proxy = "socks5://me:{SECRET}@localhost"', "proxy"),
        ("# page_size = 256", f"api_key = {SECRET}", "(at line "),
        ("http://127.0.0.1:7474", f"http://me:{SECRET}@127.0.0.1", "must not hold a user"),
        ("http://127.0.0.1:7474", "127.0.0.1:7474", "http:// or https://"),
        ("http://127.0.0.1:7474", "http://qilbee.example", "allow_plain_http"),
        ('"api.key"', '"C:\\temp\\new.key"', "single quotes"),
        ('"127.0.0.1:9464"', '"9464"', "a host and a port"),
        ("# url_file", "url_file", "exactly one of url and url_file"),
        ('url = "mirror.db"', f'url = ["postgresql://me:{SECRET}@localhost"]', "destination.url"),
    ],
)
def test_a_mistake_is_named_and_no_value_is_quoted(loads, old, new, said):
    assert old in EXAMPLE
    with pytest.raises(Misconfigured, match=re.escape(said)) as refusal:
        loads(EXAMPLE.replace(old, new, 1))
    assert SECRET not in refusal.value.message


def test_a_config_in_another_encoding_says_how_to_save_it(loads):
    with pytest.raises(Misconfigured, match="as UTF-8"):
        loads(EXAMPLE.encode("utf-16"))


@pytest.mark.parametrize("text", ["qdb1_k", "qdb1_k\n", "\ufeffqdb1_k\r\n", "\n  qdb1_k \t\n\n", "qdb1_k\u00a0"])
def test_a_key_is_trimmed(tmp_path, text):
    (tmp_path / "key").write_text(text)
    assert Key(tmp_path / "key", None).value == "qdb1_k"


def test_a_key_file_in_mid_swap_keeps_the_old_key(tmp_path):
    (path := tmp_path / "key").write_text("old")
    key = Key(path, None)
    for swap in (lambda: path.write_text(""), path.unlink):
        swap()
        key.refresh()
        assert (key.value, key.changed()) == ("old", False)
    path.write_text("new")
    assert key.changed()
