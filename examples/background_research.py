"""A lead directs three researchers in the background. It redirects one, and another's purchase needs approval.

    greenroom run examples/background_research.py:lead "Should we open a tea shop in Lisbon?"

Or run this file with Python. Kill it whenever you like: `greenroom resume` goes on, and buys nothing twice.
"""

import asyncio

from greenroom import Agent, Approve, Context, DeepAgent, Message, Runner, tool
from greenroom.testing import Reply, call
from models import HOST, choose_model

SURVEY_SECONDS = 3
# A stand-in for a seller of reports, who makes one sale for each idempotency key.
SALES: dict[str, str] = {}


@tool(idempotent=True)
async def survey(topic: str, ctx: Context) -> str:
    """Send out a survey, and wait for the replies."""
    await ctx.sleep(SURVEY_SECONDS)
    return f"The replies on {topic} are hopeful."


@tool(approval=True, idempotent=True)
async def buy_report(title: str, ctx: Context) -> str:
    """Buy a market report. It costs money."""
    SALES[ctx.idempotency_key] = title
    return f"{title}: tea sales grow 4% a year."


def research(messages: list[Message]) -> Reply:
    """What the scripted researchers say."""
    topic, *changes = (each.text for each in messages if each.role == "user")
    if not any(each.tool_calls for each in messages):
        return call("buy_report", title="Tea in Portugal") if topic == "demand" else call("survey", topic=topic)
    return " ".join([*(result.text for each in messages for result in each.tool_results), *changes])


def direct(messages: list[Message]) -> Reply:
    """What the scripted lead says."""
    match sum(each.role == "assistant" for each in messages):
        case 0:
            topics = "rents", "demand", "rivals"
            return [call("task", agent="researcher", request=topic, background=True) for topic in topics]
        case 1:
            return call("task_message", task="researcher-1.1", message="Only the old town matters.")
        case 2:
            return call("task_wait")
    news = [part for each in messages[1:] if each.role == "user" for part in each.text.split("\n\n")[1:]]
    return "\n".join(["Yes, open it.", *sorted(news)])


researcher = Agent("researcher", choose_model(research), description="Studies one topic.", tools=[survey, buy_report])
lead = DeepAgent(
    "lead",
    choose_model(direct),
    instruction="Have researchers study rents, demand and rivals in the background. Then tell the one on rents that "
    "only the old town matters.",
    subagents=[researcher],
)


async def main() -> None:
    async with Runner(lead, host=HOST) as runner:
        result = await runner.run("Should we open a tea shop in Lisbon?")
        while result.status == "paused":
            for interrupt in result.interrupts:
                print(f"Approving {interrupt.info['tool']} at {interrupt.address}.")
            result = await runner.resume(result.run_id, {each.id: Approve() for each in result.interrupts})
        print(result.output)


if __name__ == "__main__":
    asyncio.run(main())
