"""A log of what an agent did, and of who allowed it."""

import json
import os
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from greenroom.agents.middleware.base import AgentSetup, Middleware
from greenroom.components.tools.base import ToolUse
from greenroom.compose.tools.approval import decision_on
from greenroom.context import Context
from greenroom.core.functions import call_anywhere
from greenroom.schema.errors import DefinitionError, Failure
from greenroom.schema.interrupts import Approve, Reject
from greenroom.schema.messages import Message, ToolResult

Entry = dict[str, Any]


class AuditLog(Middleware):
    """`sink` is a JSON Lines file, or a function of one entry. Each write is a step, so a replay skips it."""

    def __init__(self, sink: str | os.PathLike[str] | Callable[[Entry], object], *, content: bool = False) -> None:
        if isinstance(sink, str | os.PathLike):
            sink = partial(_append, Path(sink).expanduser().absolute())
        if not callable(sink):
            raise DefinitionError("AuditLog takes the path of a file, or a function that is given each entry.")
        self._sink, self._content = sink, content

    async def before_agent(self, setup: AgentSetup, ctx: Context) -> None:
        await self._write(ctx, "start", {}, {"input": setup.messages[-1].text if setup.messages else ""})

    async def after_model(self, reply: Message, ctx: Context) -> None:
        facts = {"calls": [call.name for call in reply.tool_calls], "usage": to_jsonable_python(reply.usage)}
        await self._write(ctx, "model", facts, {"text": reply.text})

    async def wrap_tool(
        self, call: ToolUse, call_next: Callable[[], Awaitable[ToolResult]], ctx: Context
    ) -> ToolResult:
        await self._write_decision(call, ctx, "approve")
        return await call_next()

    async def after_tool(self, call: ToolUse, result: ToolResult, ctx: Context) -> None:
        await self._write_decision(call, ctx, "reject", "expired")
        facts = {"tool": call.name, "call_id": call.id, "is_error": result.is_error}
        await self._write(ctx, "tool", facts, {"arguments": call.arguments, "result": result.text})

    async def after_agent(self, output: Any, ctx: Context) -> None:
        await self._write(ctx, "end", {}, {"output": output})

    async def on_error(self, error: Exception, ctx: Context) -> None:
        failure = Failure.of(error)
        facts = {"code": failure.code, "failures": ctx.frame.scope.generation + 1}
        await self._write(ctx, "error", facts, {"message": failure.message})

    async def _write_decision(self, call: ToolUse, ctx: Context, *kinds: str) -> None:
        answer = Approve(by=call.standing.by, always=True) if call.standing else decision_on(ctx.frame)
        if answer and answer.kind in kinds:
            by = answer.by if isinstance(answer, Approve | Reject) else None
            facts: Entry = {"tool": call.name, "call_id": call.id, "decision": answer.kind, "by": by}
            facts["edited"] = isinstance(answer, Approve) and answer.arguments is not None
            if isinstance(answer, Approve) and answer.always:
                facts |= {"always": True, "standing": to_jsonable_python(call.standing)}
            reason = answer.reason if isinstance(answer, Reject) else None
            await self._write(ctx, "approval", facts, {"arguments": call.arguments, "reason": reason})

    async def _write(self, ctx: Context, event: str, facts: Entry, content: Entry) -> None:
        if self._content:
            facts = facts | ctx.frame.env.recorder.redactor.data(to_jsonable_python(content, bytes_mode="base64"))
        where = {"tenant": ctx.tenant, "session": ctx.session, "run_id": ctx.run_id, "address": ctx.address}

        async def write(step: Context) -> None:
            entry = {"id": step.idempotency_key, "at": datetime.now(UTC).isoformat(), "event": event}
            await call_anywhere(self._sink, entry | where | {"agent": ctx.frame.agent} | facts)

        name = f"audit:{event}:{facts.get('failures', 0)}".removesuffix(":0")
        await ctx.step(name, write, key=name, idempotent=True)


def _append(path: Path, entry: Entry) -> None:
    """One unbuffered append, so that the lines of several actors do not mix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "ab", buffering=0, opener=partial(os.open, mode=0o600)) as file:
        file.write(f"{json.dumps(entry)}\n".encode())
        os.fsync(file.fileno())
