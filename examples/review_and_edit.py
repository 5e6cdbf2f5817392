"""A person reviews a tool call and may rewrite it. The tool runs with exactly what they approved.

python examples/review_and_edit.py
"""

import asyncio

from greenroom import Agent, Approve, Runner, tool
from greenroom.testing import call
from models import HOST, choose_model


@tool(approval=True)
def announce(channel: str, text: str) -> str:
    """Post a message to a channel."""
    return f"Posted to {channel}: {text}"


model = choose_model(
    lambda messages: (
        " ".join(result.text for result in messages[-1].tool_results)
        or call("announce", channel="general", text="The office is closed on Friday.")
    )
)
agent = Agent("herald", model, instruction="Post the announcement, then quote what was posted.", tools=[announce])


async def main() -> None:
    async with Runner(agent, host=HOST) as runner:
        result = await runner.run("Tell the general channel that the office is closed on Friday.")
        while result.status == "paused":
            request = result.interrupts[0]
            draft = request.info["arguments"]
            text = await asyncio.to_thread(input, f"Draft: {draft}\nType a better text, or nothing to keep it: ")
            answer = Approve(arguments=draft | {"text": text}) if text else Approve()
            result = await runner.resume(result.run_id, {request.id: answer})
    print(result.output)


if __name__ == "__main__":
    asyncio.run(main())
