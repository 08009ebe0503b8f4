"""The manual's links, and the paths by which other files refer to it."""

import re
from itertools import pairwise
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def links(page):
    """The file and the anchor of each link or image that isn't a URL."""
    for block in tokens(page):
        for token in block.children or ():
            target = token.attrs.get("href") or token.attrs.get("src")
            if target and "://" not in target:
                path, _, anchor = target.partition("#")
                yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    pairs = pairwise(tokens(page))
    headings = [text.content for tag, text in pairs if tag.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_one_of_its_headings(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert set(others) <= {path for path, _ in links(readme)}


def test_a_page_that_code_or_a_message_names_exists():
    files = [ROOT / "models.toml"]
    for folder in ("simonlm", "scripts", "deploy", "bench"):
        for suffix in ("py", "js", "sh", "txt"):
            files += (ROOT / folder).rglob(f"*.{suffix}")
    files.remove(ROOT / "bench" / "kernels.py")  # It names pages of llama.cpp's docs.
    named = {name for file in files for name in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert named
    assert not [name for name in named if not (ROOT / name).exists()]
