import zipfile

from hatchling.builders.wheel import WheelBuilder

from tests.deploy.support import ROOT


def test_the_wheel_holds_the_runbook(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    assert zipfile.Path(wheel, "consumer/ops/runbook.md").read_bytes() == (ROOT / "docs/runbook.md").read_bytes()
