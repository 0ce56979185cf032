"""The README and the pages under docs/, as headings, prose and fenced examples."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Example(NamedTuple):
    place: str
    """As a link would name it: `client.md#batches`."""
    language: str
    code: str


def prose(page):
    return _FENCED.sub("", page.read_text())


def anchors(text):
    """GitHub's, for each heading."""
    headings = re.findall(r"^#+ (.+)$", text, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def examples(page):
    text = page.read_text()
    for block in _FENCED.finditer(text):
        above = _FENCED.sub("", text[: block.start()])
        yield Example(f"{page.name}#{anchors(above)[-1]}", *block.groups())
