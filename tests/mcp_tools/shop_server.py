"""A real MCP server. Usage: shop_server.py FOLDER [MODE], where MODE is http, sse, mute, held or parent."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated

FOLDER, MODE = Path(sys.argv[1]), "".join(sys.argv[2:])


def note(file, entry):
    with (FOLDER / file).open("a") as opened:
        opened.write(f"{entry}\n")


note("pids.txt", os.getpid())
if MODE == "mute":
    time.sleep(100)
if MODE == "parent":
    note("pids.txt", subprocess.Popen(["sleep", "100"], stdout=subprocess.DEVNULL).pid)
while MODE == "held" and not (FOLDER / "go").exists():
    time.sleep(0.01)

from mcp import MCPError, types  # noqa: E402
from mcp.server.mcpserver import Context, Elicit, Image, MCPServer, Resolve  # noqa: E402
from mcp.server.mcpserver.exceptions import ToolError  # noqa: E402
from pydantic import BaseModel, Field  # noqa: E402


class Shop(MCPServer):
    async def _handle_list_tools(self, ctx, params):
        """Two tools a page."""
        tools = (await super()._handle_list_tools(ctx, params)).tools
        start, fault = int((params and params.cursor) or 0), FOLDER / "fault.txt"
        if start and fault.exists():
            if fault.read_text() == "torn":
                raise MCPError(types.INTERNAL_ERROR, "the catalogue is down")
            start = 0
        more = str(start + 2) if start + 2 < len(tools) else None
        return types.ListToolsResult(tools=tools[start : start + 2], next_cursor=more)


shop, counted = Shop("shop", log_level="CRITICAL"), []


@shop.tool()
def count() -> int:
    counted.append(1)
    return len(counted)


@shop.tool()
def pay(amount: int) -> str:
    note("effects.txt", f"pay {amount}")
    return f"paid {amount}"


@shop.tool()
def crash() -> str:
    note("effects.txt", "crash")
    if (FOLDER / "effects.txt").read_text().count("crash") == 1:
        os._exit(1)
    return "survived"


@shop.tool()
async def stall() -> str:
    note("effects.txt", "stall")
    await asyncio.sleep(100)
    return "late"


@shop.tool()
def fail(ctx: Context) -> str:
    key = os.environ.get("SHOP_KEY") or ctx.request_context.request.query_params.get("key")
    raise ToolError(f"refused {key or ctx.headers['authorization']}")


@shop.tool(structured_output=False)
def photo():
    return ["front", "view", Image(data=b"pixels", format="png")]


@shop.tool()
def label(word: Annotated[str, Field(pattern=r"^\p{L}+$")], copies: Annotated[int, Field(le=2**53)] = 1) -> str:
    return word * copies


class Seat(BaseModel):
    row: int


def which_seat() -> Elicit[Seat]:
    return Elicit("Which row?", Seat)


@shop.tool()
def book(seat: Annotated[Seat, Resolve(which_seat)]) -> str:
    note("effects.txt", f"book {seat.row}")
    return f"row {seat.row}"


@shop.tool()
async def grind(rounds: int, ctx: Context) -> str:
    for done in range(rounds):
        await ctx.report_progress(done, rounds)
        await asyncio.sleep(0.05)
    return "ground"


if MODE in ("http", "sse"):
    import uvicorn

    app = shop.streamable_http_app() if MODE == "http" else shop.sse_app()

    async def answer_badly(fault, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        if fault == b"flood":
            return await send({"type": "http.response.body", "body": b"data: " + b"x" * 33 * 2**20})
        await send({"type": "http.response.body", "body": b"id: 1\nretry: 10\ndata:\n\n", "more_body": True})
        os._exit(1)

    async def gateway(scope, receive, send):
        headers = dict(scope.get("headers", []))
        if b"x-fault" in headers and headers.get(b"mcp-method") == b"tools/call":
            return await answer_badly(headers[b"x-fault"], send)
        status = 401 if b"authorization" not in headers else 504 if headers.get(b"mcp-name") == b"crash" else None
        if b"x-older" in headers and headers.get(b"mcp-method") == b"server/discover":
            status = 400
        if (expired := FOLDER / "expired").exists() and b"mcp-session-id" in headers and scope["method"] == "POST":
            expired.unlink()
            status = 404
        if scope["type"] != "http" or not status:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": status})
        return await send({"type": "http.response.body"})

    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(gateway, log_level="critical")).run([listener])
else:
    shop.run()
