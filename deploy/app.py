"""The program that the files in this folder deploy. Put your own in its place."""

from greenroom import Agent, Context, Limits, Message, Runner, ToolCall, tool
from greenroom.testing import ScriptedModel, call


@tool(approval=True)
def refund(ctx: Context, order_id: str) -> str:
    """Refund an order."""
    return f"Refunded {order_id} for {ctx.tenant}."


def script(messages: list[Message]) -> str | ToolCall:
    results = messages[-1].tool_results
    return results[0].text if results else call("refund", order_id="A-1042")


desk = Agent("desk", ScriptedModel(script), tools=[refund])
runner = Runner(desk, limits=Limits(model_calls=50))
