"""The code that follows, delivers and monitors a stream knows no particular source."""

import re
from pathlib import Path

import pytest

import consumer

PACKAGE = Path(consumer.__file__).parent


@pytest.mark.parametrize("folder", ["base", "delivery", "engine", "net", "ops"])
def test_the_shared_code_names_no_vendor(folder):
    files = list((PACKAGE / folder).rglob("*.py"))
    assert files and not [path.name for path in files if re.search("(?i)qilbee|steamcall", path.read_text())]
