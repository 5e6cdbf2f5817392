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
