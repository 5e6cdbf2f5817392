"""A lead hands two refunds to two clerks at once, and each refund waits for a person's approval.

    python examples/refund.py

The program may exit while it waits. Any later process can answer, and no finished step runs twice.
Set OPENAI_BASE_URL, OPENAI_API_KEY and OPENAI_MODEL to use a real model.
"""

import sys
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

from pydantic import BaseModel

from greenroom import Agent, Context, Message, Runner, ToolCall, ToolError, ToolResult, tool
from greenroom.testing import Reply, Wait, call
from models import choose_model

REQUEST = "Refund order A-1042, which arrived broken, and order B-2077, which never came."
DUTIES = "Look the order up, refund its total, and report what happened in one sentence."
LEDGER = Path(".greenroom/refunds.txt")


class Order(BaseModel):
    item: str
    total: Decimal


ORDERS = {
    "A-1042": Order(item="teapot", total=Decimal("34.50")),
    "B-2077": Order(item="desk lamp", total=Decimal("89.00")),
}


@tool(idempotent=True)
async def lookup(order_id: str) -> Order:
    """Read an order."""
    if order_id not in ORDERS:
        raise ToolError(f"There is no order {order_id}.")
    return ORDERS[order_id]


@tool(approval=True)
def refund(order_id: str, amount: Decimal, ctx: Context) -> str:
    """Pay money back for an order."""
    LEDGER.parent.mkdir(exist_ok=True)
    with LEDGER.open("a") as ledger:
        print(order_id, amount, ctx.idempotency_key, file=ledger)
    return f"Refunded ${amount} for order {order_id}."


def desk() -> Runner:
    model = choose_model(understudy)
    tools = lookup, refund
    returns = Agent("returns", model, description="Refunds a damaged order.", instruction=DUTIES, tools=tools)
    shipping = Agent("shipping", model, description="Refunds a lost order.", instruction=DUTIES, tools=tools)
    lead = Agent(
        "lead",
        model,
        instruction="Hand each order to the right clerk, all at once. Then sum up what they report.",
        tools=[returns.as_tool(), shipping.as_tool()],
    )
    return Runner(lead)


def understudy(messages: Sequence[Message]) -> Reply:
    """Say what a model would. It goes by the conversation alone, so a new process picks up where the last left off."""
    instruction, request, results = messages[0].text, messages[1].text, messages[-1].tool_results
    if instruction == DUTIES:
        return [Wait(0.3), play_clerk(request, results)]
    return play_lead(results)


def play_lead(reports: Sequence[ToolResult]) -> Reply:
    if reports:
        return " ".join(report.text for report in reports)
    return [
        "I will hand these to two clerks.",
        call("returns", request="Refund order A-1042."),
        call("shipping", request="Refund order B-2077."),
    ]


def play_clerk(request: str, results: Sequence[ToolResult]) -> ToolCall | str:
    order_id = next(each for each in ORDERS if each in request)
    if not results:
        return call("lookup", order_id=order_id)
    if results[0].name == "lookup":
        return call("refund", order_id=order_id, amount=str(ORDERS[order_id].total))
    return f"Order {order_id} was not refunded." if results[0].is_error else results[0].text


if __name__ == "__main__":
    from greenroom.cli import ExitCode, main

    # The same as `greenroom run examples/refund.py:desk "..."`, except that a pause counts as success.
    code = main(["run", f"{sys.argv[0]}:desk", REQUEST])
    sys.exit(0 if code == ExitCode.PAUSED else code)
