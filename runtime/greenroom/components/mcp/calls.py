"""Requests to a server: the listing, a call's rounds of questions, and whether a failure left its outcome unknown."""

import asyncio
import time
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Any, Protocol

import httpx2
from mcp import MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from greenroom.components.mcp.connection import Connection, Listing
from greenroom.components.mcp.content import content_of
from greenroom.components.mcp.continuity import Continuity
from greenroom.components.mcp.questions import Round, answers, latest_round, next_round
from greenroom.components.mcp.target import MCPUnavailable
from greenroom.components.mcp.transports import TurnedAway
from greenroom.components.tools.base import ToolError
from greenroom.context import Context
from greenroom.core.signals import OutcomeLost
from greenroom.schema.messages import Content, Text

MAX_ROUNDS = 50
POLL_SECONDS = 0.25
LISTING_DELAYS = 0.1, 1.0
_NEVER_SENT = httpx2.ConnectError, httpx2.ConnectTimeout, TurnedAway
# How the mcp package words replies that it could not read, under a code that servers also use.
_UNREADABLE = "Unexpected content type", "server answered a request with 202", "SSE stream failed"
# Also from a peer: a proxy sends these when the server behind it has gone or is slow.
_UNANSWERED = types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, types.PARSE_ERROR
_STATE_LOST = (
    "The connection to the MCP server {!r} is new, so what your earlier calls set up there, such as an open page or a "
    "transaction, may be gone. Set up again whatever this call relies on, and then repeat it if it is still needed."
)


class Server(Protocol):
    """What a request needs of an MCP server."""

    name: str
    timeout: float

    def connection(self, ctx: Context) -> AbstractAsyncContextManager[Connection]: ...


class _InvalidParams(ToolError):
    """A server's refusal of a call's parameters."""


async def list_tools(server: Server, ctx: Context) -> Listing:
    """A listing has no effect, so it is tried again, unless the server has already kept the run waiting."""
    started = time.monotonic()
    for delay in LISTING_DELAYS:
        async with server.connection(ctx) as connection:
            try:
                return await connection.list_tools(server.timeout)
            except MCPUnavailable:
                if time.monotonic() - started >= min(server.timeout, connection.target.connect_timeout):
                    raise
        await asyncio.sleep(delay)
    async with server.connection(ctx) as connection:
        return await connection.list_tools(server.timeout)


async def call_tool(server: Server, name: str, arguments: dict[str, Any], ctx: Context) -> list[Content]:
    asked = stored = latest_round(ctx.frame)
    for _ in range(MAX_ROUNDS):
        try:
            result = await _send(server, name, arguments, asked, ctx)
        except _InvalidParams:
            if asked is None or asked is not stored or asked["request_state"] is None:
                raise
            # The server's state did not outlast the pause. It will ask again, and the answers are on record.
            asked = None
            continue
        if isinstance(result, types.CallToolResult):
            return content_of(result)
        asked = next_round(ctx.frame, asked, result, {"server": server.name, "tool": name})
        if not asked["questions"]:
            await asyncio.sleep(POLL_SECONDS)
    raise OutcomeLost(f"The MCP server {server.name!r} had not finished {name!r} after {MAX_ROUNDS} rounds.")


async def _send(
    server: Server, name: str, arguments: dict[str, Any], asked: Round | None, ctx: Context, again: bool = False
) -> types.CallToolResult | types.InputRequiredResult:
    responses = answers(ctx.frame, asked) if asked else None
    was_sent = asked is not None or ctx.frame.scope.is_restart

    def not_sent(reason: str) -> BaseException:
        if was_sent:
            return OutcomeLost(f"The MCP server {server.name!r} may have run {name!r} on an earlier try. {reason}")
        return ToolError(f"The call was not made. {reason}")

    async with server.connection(ctx) as connection:
        try:
            session = await connection.session()
        except MCPUnavailable as error:
            raise not_sent(str(error)) from None
        await (continuity := Continuity(ctx.frame, connection)).check()
        # The answer to a server's question carries the state that it needs.
        if continuity.is_broken and asked is None and not latest_round(ctx.frame):
            continuity.note_told()
            lead = "An earlier try of this call may have taken effect." if was_sent else "The call was not made."
            raise ToolError(f"{lead} {_STATE_LOST.format(server.name)}")
        try:
            async with asyncio.timeout(server.timeout) as limit:
                result = await session.call_tool(
                    name,
                    arguments,
                    progress_callback=partial(_extend, limit, server.timeout),
                    input_responses=responses or None,
                    request_state=asked["request_state"] if asked else None,
                    allow_input_required=True,
                )
        except Exception as error:
            reason = connection.explain(error)
            if isinstance(error, SessionNotFoundError) and not again:
                connection.drop()
            elif isinstance(error, MCPError) and error.code == types.HEADER_MISMATCH and not again:
                # Only a connection that has seen the listing knows which arguments also go in headers.
                await connection.list_tools(server.timeout)
            elif _was_never_sent(error):
                raise not_sent(f"The server did not take the request: {reason}.") from None
            elif isinstance(error, MCPError) and _is_refusal(error):
                raise (_InvalidParams if error.code == types.INVALID_PARAMS else ToolError)(reason) from None
            else:
                # The server may be stuck, so a retry gets a new connection.
                connection.drop()
                raise OutcomeLost(f"The MCP server {server.name!r} may have run {name!r}: {reason}.") from None
        else:
            continuity.note_answered()
            if isinstance(result, types.CallToolResult) and result.is_error:
                text = "\n".join(block.text for block in content_of(result) if isinstance(block, Text))
                raise ToolError(connection.target.redact(text) or "The tool failed, and gave no reason.")
            return result
    return await _send(server, name, arguments, asked, ctx, again=True)


async def _extend(limit: asyncio.Timeout, seconds: float, *progress: Any, **named: Any) -> None:
    """A call that reports progress is alive. A report may come after the call is over."""
    with suppress(RuntimeError):
        limit.reschedule(asyncio.get_running_loop().time() + seconds)


def _was_never_sent(error: Exception) -> bool:
    """The cause alone does not tell: a reply that breaks off has the same one if its server is then gone."""
    return isinstance(error.__cause__, _NEVER_SENT) and str(error).startswith("HTTP request failed")


def _is_refusal(error: MCPError) -> bool:
    """Whether this is the server's own answer to the call."""
    lost = isinstance(error, ConnectionClosedError) or error.code in _UNANSWERED
    return not (lost or error.message.startswith(_UNREADABLE))
