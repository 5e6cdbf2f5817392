"""One connection to a server. A task of its own opens and closes it, as the mcp package requires."""

import asyncio
import contextvars
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import anyio
from mcp import Client, ClientSession, MCPError, types
from mcp.client import MCPMessage, SendNext
from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from greenroom.components.mcp.target import MCPUnavailable, Target
from greenroom.components.mcp.transports import TurnedAway, transport
from greenroom.core.codec import explain
from greenroom.schema.messages import ToolSpec

MAX_TOOLS = 10_000
CLOSE_SECONDS = 5.0


@dataclass
class Listing:
    """What a server offers. `malformed` has, by name, what is wrong with each tool that cannot be used."""

    tools: list[ToolSpec]
    malformed: dict[str, str]
    instructions: str


class Connection:
    """One connection to an MCP server, opened and closed by a task of its own."""

    def __init__(self, target: Target) -> None:
        self.target, self.id = target, uuid4().hex
        # Whether the server can keep state for one run here, and the agents whose calls it has answered.
        self.is_stateful, self.users = False, set[str]()
        self._malformed: dict[str, str] = {}
        self._session: ClientSession | None = None
        self._problem = "it was closed"
        self._settled, self._unwanted = asyncio.Event(), asyncio.Event()
        self._waiting, self._dropped = 0, False
        # Task.cancel would cut through the shield under which the mcp package ends the process.
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + target.connect_timeout)
        # An empty context, so that the connection does not keep its first caller's run in memory.
        self._owner = asyncio.create_task(self._own(), context=contextvars.Context())

    @property
    def usable(self) -> bool:
        return not self._dropped

    def drop(self) -> None:
        """The next call gets a new connection, and this one closes once its calls are over."""
        self._dropped = True

    async def close(self) -> None:
        self.drop()
        self._unwanted.set()
        self._scope.deadline = anyio.current_time() + (CLOSE_SECONDS if self._session else 0)
        await asyncio.wait([self._owner])

    async def session(self) -> ClientSession:
        self._waiting += 1
        try:
            await self._settled.wait()
        finally:
            self._waiting -= 1
            if not self._waiting and not self._settled.is_set():
                self.drop()
        if self._session is None:
            mend = "Check its url and headers" if self.target.url else "Check its command, and what it wrote to stderr"
            raise MCPUnavailable(f"Cannot connect to the MCP server {self.target.name!r}: {self._problem}. {mend}.")
        return self._session

    async def list_tools(self, timeout: float) -> Listing:
        session = await self.session()
        specs: list[ToolSpec] = []
        cursors: set[str] = set()
        cursor = None
        try:
            async with asyncio.timeout(timeout):
                while True:
                    page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursor))
                    specs += [ToolSpec(each.name, each.description or "", each.input_schema) for each in page.tools]
                    if (cursor := page.next_cursor) in cursors or len(specs) > MAX_TOOLS:
                        problem = f"its pages repeat, or hold more than {MAX_TOOLS} tools"
                        break
                    if not cursor:
                        for spec in specs:
                            self._malformed.pop(spec.name, None)
                        return Listing(specs, dict(self._malformed), session.instructions or "")
                    cursors.add(cursor)
        except Exception as error:
            self.drop()
            problem = self.explain(error)
        raise MCPUnavailable(f"The MCP server {self.target.name!r} did not list all its tools: {problem}.")

    def explain(self, error: BaseException) -> str:
        """Only errors known to be harmless are quoted: an HTTP library's may hold a header."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error.__cause__, TurnedAway):
            error = error.__cause__
        if isinstance(error, TimeoutError):
            return "it did not answer in time"
        quotable = isinstance(error, MCPError | OSError | TurnedAway)
        return self.target.redact(str(error)).rstrip(".") if quotable else type(error).__name__

    def _note_session(self) -> None:
        # A shared connection serves many runs, so no run's state is expected of it.
        self.is_stateful = self.target.per_run

    async def _without_malformed_tools(self, message: MCPMessage[ClientSession], send: SendNext) -> dict[str, Any]:
        """The mcp package refuses a whole page for one mistake, even in a field that is never used here."""
        page = await send(message)
        if message.method != "tools/list" or not isinstance(page.get("tools"), list):
            return page
        version, kept = message.context.protocol_version or "", []
        # A mistake of the page's own is not blamed on its tools.
        validate_server_result(message.method, version, page | {"tools": []})
        for listed in page["tools"]:
            fields = listed if isinstance(listed, dict) else {}
            tool = {key: fields[key] for key in ("name", "description", "inputSchema") if fields.get(key) is not None}
            try:
                validate_server_result(message.method, version, page | {"tools": [tool]})
                kept.append(tool)
            except ValidationError as error:
                self._malformed[str(tool.get("name", ""))] = explain(error).replace("tools.0.", "")
        return page | {"tools": kept}

    async def _own(self) -> None:
        try:
            with self._scope:
                client = Client(
                    transport(self.target, self.drop, self._note_session),
                    middleware=[self._without_malformed_tools],
                    elicitation_callback=_refuse_live_question,
                    # Checking would list the tools again, and report a call that ran as one that failed.
                    validate_tool_results=False,
                    cache=None,
                )
                async with client:
                    if not self._unwanted.is_set():
                        self._scope.deadline = float("inf")
                    self._session = client.session
                    self._settled.set()
                    await self._unwanted.wait()
            if not self._unwanted.is_set():
                self._problem = f"it did not answer within connect_timeout ({self.target.connect_timeout:g} s)"
        except Exception as error:
            self._problem = self.explain(error)
        finally:
            self.drop()
            self._settled.set()


async def _refuse_live_question(context: object, params: object) -> types.ErrorData:
    """A server of the older protocol keeps its call open while it asks, which no pause can outlast."""
    message = "This client takes questions only as input_required results, which need MCP 2026-07-28 or later."
    return types.ErrorData(code=types.INVALID_REQUEST, message=message)
