"""The manual's links and its list of flags. Its examples run in tests/real/test_docs.py."""

import re

import pytest

from router.options import ServeOptions
from tests.manual import PAGES, ROOT, anchors, prose


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(prose(target)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    links = re.findall(r"\]\((?!https?://)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    assert [link for link in links if not resolves(page, link)] == []


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert [page.name for page in others if f"(docs/{page.name})" not in prose(readme)] == []


def test_the_table_of_serve_has_each_flag_and_no_other():
    table = prose(ROOT / "docs/operations.md").partition("### serve\n")[2].partition("\n#")[0]
    first_column = "".join(re.findall(r"^\|[^|]*", table, re.MULTILINE))
    flags = {name.replace("_", "-") for name in ServeOptions.model_fields}
    assert set(re.findall(r"`--([\w-]+)`", first_column)) == flags
