"""Every Python block in the README and docs runs, and every relative link leads somewhere."""

import ast
import asyncio
import inspect
import re
import sys
from pathlib import Path
from textwrap import dedent
from types import ModuleType

import pytest

from greenroom import Runner
from greenroom.testing import ScriptedServer, call

ROOT = Path(__file__).parents[1]
PAGES = {path.relative_to(ROOT).as_posix(): path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
BLOCK = re.compile(r"^ *```(?:python|py)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)

# These name a machine that is not here, so they are only compiled. Each is known by a piece of its text.
NEEDS_A_SERVICE = {"docs/cluster.md": 'address="10.0.0.1:6379"', "docs/stores.md": "postgresql://app@db.internal"}

MODEL = """
from greenroom import Agent, OpenAIChat, Runner, tool
model = OpenAIChat("any")

@tool
def lookup(order_id: str) -> str:
    "Find an order."
    return "Shipped."
"""
LEAD = f"""{MODEL}
from greenroom import Approve

@tool(approval=True)
def refund(order_id: str, amount: float) -> str:
    "Pay money back."
    return "Refunded."

lead = Agent("lead", model, tools=[Agent("clerk", model, description="Refunds.", tools=[refund]).as_tool()])
"""
# What a page's fragments presume.
PRELUDES = {
    "docs/components.md": """
from pathlib import Path
Path("docs").mkdir()
Path("docs/runs.md").write_text("How do I cancel? Call cancel.")
""",
    "docs/deep-agent.md": f"""{MODEL}
from greenroom import DeepAgent
reviewer, search, notes = Agent("reviewer", model, description="Reviews."), lookup, "Tea is up."
""",
    "docs/jobs.md": f"""{MODEL}
agent, tickets = Agent("sorter", model), [dict(id="T-1", body="Late"), dict(id="T-2", body="Broken")]
""",
    "docs/mcp.md": MODEL,
    "docs/middleware.md": f"{MODEL}\nfrom greenroom import Middleware\nbackup = OpenAIChat('other')",
    "docs/models.md": "key, token, url = 'key', 'token', 'https://shop.example.com/mcp'",
    "docs/multi-agent.md": f"""{MODEL}
from greenroom import LoopAgent, SequentialAgent, break_loop, transfer_to_parent
repairs = Agent("repairs", model, description="Repairs.")
""",
    "docs/runs.md": LEAD,
    "docs/serving.md": f"{LEAD}\nkey = 'a-key-that-is-long-enough-to-be-accepted'",
    "docs/stores.md": f"""{MODEL}
from datetime import timedelta
lead = Agent("lead", model, tools=[lookup])
async with Runner(lead) as runner:
    run_id = (await runner.run("Look up A-1")).run_id
""",
    "docs/tenants.md": """
from collections.abc import Sequence
from typing import Any
from greenroom import Context, ToolSpec

class Broker:
    async def list_tools(self, ctx):
        return [ToolSpec(name, "Does it.", {"type": "object"}) for name in ("track", "refund")]

    async def invoke(self, name, arguments, ctx):
        return "On its way."

broker, books_key = Broker(), "key"
""",
    "docs/testing.md": f"{MODEL}\nfrom greenroom.testing import Attempts, Drop, HttpError",
}
# What must hold afterwards, where a run could fail without raising.
OUTCOMES = {
    "docs/components.md": "assert found",
    "docs/deep-agent.md": "assert report == 'Tea.'",
    "docs/jobs.md": "assert item.result.output == 'Done.'",
    "docs/observability.md": "provider.shutdown()\nassert 'completed' in metrics_text(runner)",
    "docs/stores.md": "assert result.output == 'Done.' and result.run_id != run_id",
    "docs/tenants.md": "async with Runner(agent) as r: assert (await r.runs(tenant='books'))[0].status == 'completed'",
}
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
