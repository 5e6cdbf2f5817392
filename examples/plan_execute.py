"""A planner writes steps, an executor takes one at a time, and the plan is revised after each.

python examples/plan_execute.py
"""

from collections.abc import Sequence

from greenroom import Agent, Message, PlanExecuteAgent, Runner, tool
from greenroom.testing import Reply, call
from models import HOST, choose_model

FARES = {"train": 89, "coach": 34}


@tool(idempotent=True)
async def fare(vehicle: str) -> str:
    """The fare from Lisbon to Porto by "train" or "coach"."""
    return f"The {vehicle} costs {FARES[vehicle]} euros."


def play_planner(messages: Sequence[Message]) -> Reply:
    results = " ".join(message.text for message in messages if message.text.startswith("[clerk]"))
    steps = [f"Look up the {vehicle} fare." for vehicle in FARES if vehicle not in results]
    return call("final_answer", steps=steps) if steps else call("final_answer", answer="The coach, by 55 euros.")


def play_clerk(messages: Sequence[Message]) -> Reply:
    if results := messages[-1].tool_results:
        return results[0].text
    return call("fare", vehicle=next(each for each in FARES if each in messages[-1].text))


clerk = Agent("clerk", choose_model(play_clerk), description="Looks up one fare at a time.", tools=[fare])
trip = PlanExecuteAgent("trip", choose_model(play_planner), clerk, max_rounds=5)

if __name__ == "__main__":
    result = Runner(trip, host=HOST).run_sync("Which is cheaper from Lisbon to Porto, train or coach?")
    print(result.output)
