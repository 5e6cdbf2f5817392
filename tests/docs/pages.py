"""The pages of the manual, their fenced blocks, and which of those a test runs."""

from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = {path.relative_to(ROOT).as_posix(): path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    def using(self, stand_in, real):
        assert stand_in in self.text, f"{self} no longer has {stand_in}"
        return replace(self, text=self.text.replace(stand_in, real))


# A fence with no language is a drawing.
BLOCKS = [
    Block(page, token.map[0] + 1, token.info, token.content)
    for page, text in sorted(PAGES.items())
    for token in MarkdownIt().parse(text)
    if token.type == "fence" and token.info
]
CLAIMED: set[Block] = set()
NOT_FOUND: list[tuple[str, str]] = []


def runs(page, **pieces):
    """Mark a test as running blocks of a page. Each argument gets the block that holds that piece of text."""

    def decorate(test):
        for name, piece in pieces.items():
            found = [block for block in BLOCKS if block.page == page and piece in block.text]
            if not found:
                NOT_FOUND.append((page, piece))
            CLAIMED.update(found)
            test = pytest.mark.parametrize(name, found, ids=str)(test)
        return test

    return decorate
