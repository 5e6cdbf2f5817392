"""Every relative link leads somewhere."""

import re

from pages import PAGES, ROOT


def prose(text):
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_relative_links_resolve():
    broken = []
    for page, text in PAGES.items():
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(text))):
            name, _, anchor = link.partition("#")
            target = (ROOT / page).parent / name if name else ROOT / page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page, link))
    assert not broken


def test_the_readme_lists_each_page_once():
    rows = re.findall(r"^\| \[.*?\]\((.*?)\)", PAGES["README.md"], re.MULTILINE)
    assert sorted(rows) == sorted(page for page in PAGES if page.startswith("docs/"))
