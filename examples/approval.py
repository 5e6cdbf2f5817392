"""A tool that waits for approval, but only when much is at stake.

python examples/approval.py
"""

import asyncio

from greenroom import Agent, Approve, Reject, Runner, tool
from greenroom.testing import call
from models import HOST, choose_model


@tool(approval=lambda price: price > 100)
def book(trip: str, price: int) -> str:
    """Buy a ticket. The price is in euros."""
    return f"Booked {trip} for {price} euros."


model = choose_model(
    lambda messages: (
        " ".join(result.text for result in messages[-1].tool_results)
        or [call("book", trip="the airport bus", price=12), call("book", trip="the flight to Lisbon", price=240)]
    )
)
agent = Agent("travel", model, instruction="Book what is asked for, and say what happened.", tools=[book])


async def main() -> None:
    async with Runner(agent, host=HOST) as runner:
        result = await runner.run("Book the airport bus (12 euros) and the flight to Lisbon (240 euros).")
        while result.status == "paused":
            request = result.interrupts[0]
            reply = await asyncio.to_thread(input, f"Book {request.info['arguments']}? Type yes, or a reason not to: ")
            answer = Approve() if reply.strip().lower() in ("y", "yes") else Reject(reply)
            result = await runner.resume(result.run_id, {request.id: answer})
    print(result.output)


if __name__ == "__main__":
    asyncio.run(main())
