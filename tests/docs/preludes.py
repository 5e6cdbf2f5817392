"""What each page's Python blocks presume, and what must hold after them."""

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
    "docs/console.md": LEAD,
    "docs/deep-agent.md": f"""{MODEL}
from greenroom import DeepAgent
reviewer, search, notes = Agent("reviewer", model, description="Reviews."), lookup, "Tea is up."
""",
    "docs/jobs.md": f"""{MODEL}
import asyncio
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
    "docs/workers.md": LEAD,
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
# Puts to work what the blocks only define, and checks runs that could fail without raising.
OUTCOMES = {
    "docs/agents.md": """
from unittest.mock import Mock
from greenroom import Approve, Runner

deps = Mock(**{"payments.refund.return_value": "Paid."})
async with Runner(lead, deps=lambda: deps) as runner:
    paused = await runner.run("Refund order A-1042")
    assert (await runner.resume(paused.run_id, {paused.interrupts[0].id: Approve()})).output == "Done."
assert deps.payments.refund.call_args.args == ("A-1042", 40)
""",
    "docs/restarts.md": """
from unittest.mock import AsyncMock, Mock
from greenroom import Agent, Runner
from greenroom.testing import ScriptedModel, call

deps = Mock(**{"hotels.hold.return_value": "H-1", "hotels.confirm.return_value": "Booked."})
deps.books.unpaid, deps.bank.pay.return_value = AsyncMock(return_value=[Mock(id=1), Mock(id=2)]), None
clerk = Agent("clerk", ScriptedModel(call("book", city="Oslo"), call("settle"), "Done."), tools=[book, settle])
async with Runner(clerk, deps=lambda: deps, host="local") as runner:
    result = await runner.run("Book a room, and pay the bills")
    for answer in 3, True, True:
        result = await runner.resume(result.run_id, {result.interrupts[0].id: answer})
assert result.output == "Done." and deps.bank.pay.call_count == 2
deps.hotels.hold.assert_called_once_with("Oslo")
deps.hotels.confirm.assert_called_once_with("H-1", 3)
""",
    "docs/callbacks.md": f"""{MODEL}
from contextlib import redirect_stdout
from io import StringIO

with redirect_stdout(StringIO()) as printed:
    async with Runner(Agent("clerk", model), callbacks=[Timer()]) as runner:
        await runner.run("Hello")
assert "agent clerk " in printed.getvalue()
""",
    "docs/components.md": "assert found",
    "docs/deep-agent.md": "assert report == 'Tea.'",
    "docs/jobs.md": "assert item.result.output == 'Done.'",
    "docs/middleware.md": """
assert await agent.invoke("Hello") == "Done."

paid = []
def refund(order_id: str, amount: float) -> None:
    paid.append(amount)

from greenroom.testing import ScriptedModel, call
script = ScriptedModel(*(call("refund", order_id="A-1", amount=each) for each in (500, "34.50")), "Done.")
await Agent("clerk", script, tools=[refund], middleware=[CapRefunds()]).invoke("Refund")
assert paid == [100, 34.5]
""",
    "docs/multi-agent.md": "assert await studio.invoke('Tea') == await desk.invoke('Hello') == 'Done.'\n"
    "assert await simulation.invoke('Find A-1') == 'Done.'",
    "docs/observability.md": "provider.shutdown()\nassert 'completed' in metrics_text(runner)",
    "docs/serving.md": """
from fastapi.testclient import TestClient

with TestClient(app, headers={"Authorization": f"Bearer {key}"}) as client:
    assert client.post("/agents/api/runs", json={"input": "Hello"}).status_code == 202
""",
    "docs/stores.md": """
from greenroom import StoredValue

assert result.output == "Done." and result.run_id != run_id
assert migrate(StoredValue("lead", {"total": 4}, "1", "No currency")) == {"total": 4, "currency": "EUR"}
""",
    "docs/tenants.md": "async with Runner(agent) as r: assert (await r.runs(tenant='books'))[0].status == 'completed'",
    "docs/testing.md": """
import asyncio
from pathlib import Path

assert "repeated effect: 'refund of 40' happened 2 times" in str(report)
await asyncio.to_thread(test_a_refund_waits_for_approval, Path.cwd())
""",
}
