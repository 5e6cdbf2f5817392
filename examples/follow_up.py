"""An agent asks a follow-up question. The program exits while it waits, and a new process brings the answer.

python examples/follow_up.py                  # stops to ask
python examples/follow_up.py RUN_ID "Porto"   # carries on
"""

import asyncio
import sys
from collections.abc import Sequence

from greenroom import Agent, Context, Message, Runner, tool
from greenroom.testing import Reply, call
from models import HOST, choose_model


@tool(idempotent=True)
async def ask_user(question: str, ctx: Context) -> str:
    """Ask the user for something that you need and cannot look up."""
    return await ctx.ask(question, answer=str)


def understudy(messages: Sequence[Message]) -> Reply:
    if answers := messages[-1].tool_results:
        return f"Spend Saturday walking around {answers[0].text}, and Sunday in its museums."
    return call("ask_user", question="Which city are you going to?")


agent = Agent("guide", choose_model(understudy), instruction="Plan trips. Ask rather than guess.", tools=[ask_user])


async def main(run_id: str | None = None, answer: str = "") -> None:
    async with Runner(agent, host=HOST) as runner:
        if run_id is None:
            result = await runner.run("Plan my weekend away.")
        else:
            questions = await runner.interrupts(run_id)
            result = await runner.resume(run_id, {question.id: answer for question in questions[:1]})
    if result.status == "paused":
        print(f"{result.interrupts[0].info}\nAnswer with: python {sys.argv[0]} {result.run_id} ANSWER")
    else:
        print(result.output)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
