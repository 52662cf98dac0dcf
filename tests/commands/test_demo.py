"""The demo, through the installed command."""

import os
import re
import signal
import subprocess

import pytest

from tests.support.processes import INSTALLED


@pytest.fixture
def demo(tmp_path):
    """It starts among settings that would break it, if it read them."""
    (tmp_path / "config.toml").write_text("not a config")
    environment = os.environ | {"TMPDIR": str(tmp_path), "CONSUMER_CONFIG": "absent", "CONSUMER_OPS__LISTN": "x"}
    with subprocess.Popen(
        [INSTALLED, "demo"], cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        yield process
        process.terminate()


def assert_nothing_is_left(folder, shown):
    assert [path.name for path in folder.iterdir()] == ["config.toml"]
    workers = re.findall(r"as process (\d+)", shown)
    assert workers
    for pid in workers:
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


@pytest.mark.slow
def test_it_tells_the_whole_story_with_figures_that_agree(demo, tmp_path):
    shown = " ".join(demo.communicate()[0].split())
    assert demo.returncode == 0, shown

    def figures(pattern):
        return [int(figure.replace(",", "")) for figure in re.search(pattern.replace("#", r"([\d,]+)"), shown).groups()]

    planned = figures(r"cache: # added \(only on the server\), # changed \(with other content\), # removed")
    assert [sum(planned)] == figures("Yet # records now differ")
    assert figures("It kept # rows") == figures("All # lost writes are back")
    assert re.search(
        "Nothing lost.*healthy: compatible.*halted: history_incompatible.*In step.*no drift.*is closed", shown
    )
    assert_nothing_is_left(tmp_path, shown)


def test_stopped_half_way_it_leaves_nothing_behind(demo, tmp_path):
    shown = next(line for line in demo.stdout if "Started" in line)
    demo.send_signal(signal.SIGTERM)
    shown += demo.stdout.read()
    assert (demo.wait(), "Traceback" in shown) == (1, False)
    assert_nothing_is_left(tmp_path, shown)
