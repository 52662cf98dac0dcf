"""Past each limit the refusal is quick and clear, under a cap on memory and time."""

import gzip
import resource
from pathlib import Path

import msgspec
import pytest

from consumer.config import CONFIG_BYTES_MAX
from consumer.net.http import RESPONSE_BYTES_MAX
from tests.engine.support import loaded
from tests.support import eventually
from tests.support.processes import Process

MEMORY_BYTES = 512 * 2**20  # thread stacks count too
CPU_SECONDS = 5


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))


def peak_bytes(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def refusal_of(folder, config):
    done = Process(folder, ["run", "--config", config], before=capped).wait(20)
    assert done.code == 2 and "Traceback" not in done.err and len(done.err) < 5000, done.err[-2000:]
    return done.err


HOSTILE_CONFIGS = {
    "too long": ("#" * (CONFIG_BYTES_MAX + 1), "is over 1,048,576 bytes"),
    "nested arrays": ("a = " + "[" * 500_000, "nested too deeply"),
    "nested tables": ("a = " + "{a = " * 100_000, "nested too deeply"),
    "a dotted name": ("a." * 400_000 + "a = 1", "nested too deeply"),
    "a dotted header": ("[" + '"a" . ' * 100_000 + "a]", "nested too deeply"),
    "a long name": ("a" * 900_000 + " = 1", "is not a setting"),
    "a long number": ("a = " + "9" * 900_000, "not valid TOML"),
    "many mistakes": ("[destination]\n" + "".join(f"a{number} = 1\n" for number in range(20_000)), "is not a setting"),
}


@pytest.mark.parametrize("kind", HOSTILE_CONFIGS)
def test_a_config_past_its_limits(tmp_path, kind):
    text, said = HOSTILE_CONFIGS[kind]
    (tmp_path / "config.toml").write_text(text)
    assert said in refusal_of(tmp_path, "config.toml")


def test_a_config_or_a_key_with_no_end(world):
    assert "is over" in refusal_of(world.folder, "/dev/zero")
    world.stream["api_key_file"] = "/dev/zero"
    assert "is over 16,384 bytes" in refusal_of(world.folder, world.save())


def test_a_config_of_two_thousand_streams_is_within_the_limits(world):
    for number in range(2000):
        world.add_stream(f"stream-{number}", f"agent-{number}")
    assert len(world.run("status", "--json", before=capped).json()["streams"]) == 2001


@pytest.mark.parametrize("encoding", ["identity", "gzip"])
def test_an_answer_past_the_size_limit_is_cut_off_and_retried(world, encoding):
    world.source.create()
    piece = b" " * RESPONSE_BYTES_MAX
    body = gzip.compress(piece) * 500 if encoding == "gzip" else piece * 12
    world.faults.add("/diagnose", body=body, headers={"Content-Encoding": encoding})
    daemon = world.start(before=capped)
    assert "more than 16 MiB" in eventually(lambda: daemon.logs("retrying"))[0]["message"]
    world.until_in_step()
    assert peak_bytes(daemon) < RESPONSE_BYTES_MAX * 10


def test_a_read_past_the_size_limit_is_asked_for_in_halves(world):
    loaded(world)
    world.source.write(10, "creates")
    world.faults.add("/batch", body=b" " * (RESPONSE_BYTES_MAX + 1))
    earlier = world.qilbee.count("/batch")
    world.once(before=capped)
    assert world.qilbee.count("/batch") == earlier + 3 and world.mirror() == world.source.visible()


def test_records_as_large_as_the_server_allows_are_within_the_limits(world):
    for _ in range(2):
        for _ in range(300):
            world.source.create("large", data="x" * 65_000)
        world.once(before=capped)
    assert world.mirror() == world.source.visible()


@pytest.mark.slow
def test_a_record_nested_a_million_deep_is_stored(world):
    world.source.create("deep", data=msgspec.Raw(b"[" * 10**6 + b"]" * 10**6))
    world.once(before=capped)
    assert world.mirror() == world.source.visible()
