"""The `app.py` that the manual's commands name. Its lead asks for two refunds, and repeats what came of them."""

from greenroom import Agent, Runner, tool
from greenroom.testing import ScriptedModel, call


@tool(approval=True)
def refund(order_id: str, amount: int) -> str:
    """Pay money back."""
    return f"Refunded {amount} for {order_id}."


def script(messages):
    if results := messages[-1].tool_results:
        return " ".join(result.text for result in results)
    return [call("refund", order_id="A-1042", amount=40), call("refund", order_id="B-2077", amount=89)]


lead = Runner(Agent("lead", ScriptedModel(script), tools=[refund]), host="local")
