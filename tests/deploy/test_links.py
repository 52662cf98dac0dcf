"""Every link in the manual, and every page that the code names, exists."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def exists(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not exists(page, link)] == []


def test_each_page_that_the_code_names_exists():
    files = [ROOT / "config.example.toml", *(ROOT / "consumer").rglob("*.py"), *(ROOT / "deploy").rglob("*")]
    named = {name for file in files if file.is_file() for name in re.findall(r"docs/\w+\.md", file.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []
