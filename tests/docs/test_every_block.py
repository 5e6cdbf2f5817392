"""Nothing that the manual shows is left unrun."""

import re
from importlib import import_module
from pathlib import Path

from pages import BLOCKS, CLAIMED, NOT_FOUND, ROOT


def test_each_block_has_a_test_and_each_test_its_blocks():
    for module in Path(__file__).parent.glob("test_*.py"):
        import_module(module.stem)
    assert not NOT_FOUND, "No block holds this text any more. Mend the @runs that names it."
    unrun = [str(block) for block in BLOCKS if block not in CLAIMED]
    assert not unrun, "Give each of these a test in tests/docs, marked with @runs."


def test_a_test_names_each_example():
    programs = [path.stem for path in ROOT.glob("examples/*.py") if "__main__" in path.read_text()]
    files = {path: path.read_text() for path in ROOT.glob("tests/*/test_*.py") if path.parent.name != "docs"}
    tests = "".join(text for path, text in files.items() if path.parent.name == "examples" or '"examples"' in text)
    assert programs
    assert not [name for name in programs if not re.search(rf'"{name}(\.py\b|")', tests)]
