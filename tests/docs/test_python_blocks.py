"""Every Python block runs."""

import ast
import asyncio
import inspect
import re
import sys
from textwrap import dedent
from types import ModuleType

import pytest
from pages import PAGES, ROOT
from preludes import OUTCOMES, PRELUDES

from greenroom import Runner
from greenroom.testing import ScriptedServer, call

BLOCK = re.compile(r"^ *```(?:python|py)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)

# These name a machine that is not here, so they are only compiled. Each is known by a piece of its text.
NEEDS_A_SERVICE = {"docs/cluster.md": 'address="10.0.0.1:6379"', "docs/stores.md": "postgresql://app@db.internal"}

FIRST_CALLS = {
    "Refund": call("clerk", request="Pay back A-1042"),
    "Pay back": call("refund", order_id="A-1042", amount=40),
    "Study": call("write_file", path="report.md", content="Tea."),
    "Look up": call("lookup", order_id="A-1"),
}


def reply(messages):
    last = messages[-1]
    calls = [each for start, each in FIRST_CALLS.items() if last.role == "user" and last.text.startswith(start)]
    return calls or "Done."


def compiled(source, name):
    return compile(source, name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


def blocks(page):
    """Each padded, so that a traceback has the page's line numbers."""
    text = PAGES[page]
    return ["\n" * text.count("\n", 0, each.start(1)) + dedent(each[1]) for each in BLOCK.finditer(text)]


@pytest.mark.parametrize("page", sorted(filter(blocks, PAGES)))
def test_the_code_runs(page, tmp_path, monkeypatch, capsys):
    code = [compiled(PRELUDES.get(page, ""), "prelude")]
    for source in blocks(page):
        block = compiled(source, str(ROOT / page))
        if page not in NEEDS_A_SERVICE or NEEDS_A_SERVICE[page] not in source:
            code.append(block)
    code.append(compiled(OUTCOMES.get(page, ""), "outcome"))

    module = ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    monkeypatch.setitem(Runner.__init__.__kwdefaults__, "host", "local")
    monkeypatch.chdir(tmp_path)
    with ScriptedServer(reply) as server, asyncio.Runner(loop_factory=asyncio.new_event_loop) as loop:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "key")
        for block in code:
            if inspect.iscoroutine(running := eval(block, vars(module))):
                loop.run(running)
    if page in ("README.md", "docs/runs.md"):
        assert capsys.readouterr().out.endswith("Done.\n")
        assert len(server.requests) == 4


@pytest.mark.parametrize("page", NEEDS_A_SERVICE)
def test_each_exemption_names_one_block(page):
    assert sum(NEEDS_A_SERVICE[page] in source for source in blocks(page)) == 1
