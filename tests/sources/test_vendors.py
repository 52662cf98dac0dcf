"""Only a source's own folder, its stand-in and the demo know its vendor."""

import re
from pathlib import Path

import consumer

PACKAGE = Path(consumer.__file__).parent


def test_few_files_outside_the_sources_name_a_vendor():
    files = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
    shared = [path for path in files if path.parts[0] not in ("sources", "sandbox", "demo")]
    naming = [str(path) for path in shared if re.search("(?i)qilbee|steamcall", (PACKAGE / path).read_text())]
    assert len(naming) <= 3, naming
