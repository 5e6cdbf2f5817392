"""An agent uses an MCP server's tools. One of them waits for approval.

    python examples/mcp_tools.py

It needs the mcp extra. With the argument `serve`, this file is the server.
"""

import asyncio
import sys

from greenroom import Agent, Approve, MCPServer, Reject, Runner
from greenroom.testing import call
from models import HOST, choose_model


def serve() -> None:
    from mcp.server import mcpserver

    server, stock = mcpserver.MCPServer("pantry", log_level="WARNING"), {"flour": 1}

    @server.tool()
    def count(item: str) -> int:
        """How many bags are in stock."""
        return stock.get(item, 0)

    @server.tool()
    def order(item: str, bags: int) -> str:
        """Buy more."""
        return f"Ordered {bags} bags of {item}."

    server.run()


async def main() -> None:
    pantry = MCPServer("pantry", command=[sys.executable, __file__, "serve"], approval=["order"], idempotent=["count"])
    model = choose_model(
        lambda messages: (
            {
                1: call("count", item="flour"),
                3: call("order", item="flour", bags=4),
            }.get(len(messages))
            or messages[-1].tool_results[0].text
        )
    )
    async with Runner(Agent("cook", model, tools=[pantry]), host=HOST) as runner:
        result = await runner.run("Bring the flour up to five bags.")
        while result.status == "paused":
            request = result.interrupts[0]
            reply = await asyncio.to_thread(input, f"Order {request.info['arguments']}? Type yes, or a reason not to: ")
            answer = Approve() if reply.strip().lower() in ("y", "yes") else Reject(reply)
            result = await runner.resume(result.run_id, {request.id: answer})
    print(result.output)


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        serve()
    else:
        asyncio.run(main())
