"""The manual's links lead somewhere, every page can be found, and the whole stays short."""

import re

import pytest

from tests.manual.reading import PAGES
from tests.support import ROOT

MOST_WORDS = 28_000
GENERATED = "docs/commands.md"
MANUAL = [page for page in PAGES if page == "README.md" or page.startswith("docs/")]


def prose_of(file):
    """Leaves out the blocks, in which `#` starts a comment and not a heading."""
    return re.sub(r"^ *```.*?^ *```", "", file.read_text(), flags=re.S | re.M)


def anchors_of(file):
    """Names each heading as GitHub does, which numbers the repeats."""
    headings = re.findall(r"^#+ (.*)", prose_of(file), re.M)
    names = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    repeats = (names[:place].count(name) for place, name in enumerate(names))
    return {f"{name}-{n}" if n else name for name, n in zip(names, repeats, strict=True)}


def links_of(file):
    """Yields the file and the anchor of each link or picture within the repository."""
    for link in re.findall(r"\]\(([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose_of(file))):
        if not re.match(r"https?://", link):
            path, _, anchor = link.partition("#")
            yield (file.parent / (path or file.name)).resolve(), anchor


def broken_links_of(file):
    return [
        f"{target.name}#{anchor}".rstrip("#")
        for target, anchor in links_of(file)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    assert broken_links_of(ROOT / page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    links = "[a](#the-fused-way) [b](#the-fused-way-1) [c](#comment) ![d](gone.png)"
    page = tmp_path / "page.md"
    page.write_text(f"# The `fused` way\n# The fused way\n```sh\n# comment\n```\n{links}\n")
    assert broken_links_of(page) == ["page.md#comment", "gone.png"]


def test_the_readme_leads_to_every_page():
    linked = {target for target, _ in links_of(ROOT / "README.md")}
    assert [p for p in MANUAL if p != "README.md" and (ROOT / p).resolve() not in linked] == []


def test_the_manual_is_short():
    texts = [(ROOT / page).read_text() for page in MANUAL if page != GENERATED]
    assert sum(len(text.split()) for text in texts) <= MOST_WORDS
