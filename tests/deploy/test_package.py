import re
import zipfile

from hatchling.builders.wheel import WheelBuilder

from tests.deploy.support import ROOT, VERSION


def test_the_wheel_holds_the_runbook(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    assert zipfile.Path(wheel, "consumer/ops/runbook.md").read_bytes() == (ROOT / "docs/runbook.md").read_bytes()


def test_the_newest_heading_of_the_changelog_is_the_version_of_the_package():
    headings = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert headings[0] == VERSION
