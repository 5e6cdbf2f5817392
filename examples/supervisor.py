"""A supervisor sends one question to two workers in turn, and answers from their reports.

python examples/supervisor.py
"""

from greenroom import Agent, Runner, Supervisor, tool
from greenroom.testing import call
from models import HOST, choose_model

STOCK = {"teapot": 3, "desk lamp": 0}
DAYS = {"Lisbon": 2, "Oslo": 4}


@tool(idempotent=True)
async def in_stock(item: str) -> int:
    """Count what is in the warehouse. Name the item in the singular."""
    return STOCK.get(item, 0)


@tool(idempotent=True)
async def delivery_days(city: str) -> int:
    """How many days a parcel takes to a city."""
    return DAYS[city]


warehouse = Agent(
    "warehouse",
    choose_model(call("in_stock", item="teapot"), "There are 3 teapots."),
    description="Knows what is in stock.",
    tools=[in_stock],
)
shipping = Agent(
    "shipping",
    choose_model(call("delivery_days", city="Oslo"), "Oslo takes 4 days."),
    description="Knows delivery times.",
    tools=[delivery_days],
)
script = call("transfer_to_warehouse"), call("transfer_to_shipping"), "Yes: two teapots can reach Oslo in 4 days."
desk = Supervisor("desk", choose_model(*script), [warehouse, shipping])

if __name__ == "__main__":
    result = Runner(desk, host=HOST).run_sync("Can I get two teapots to Oslo within a week?")
    print(result.output)
