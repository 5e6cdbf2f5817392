"""Pydantic AI, streamed, with no store and no tracing."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta, Tool
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.systems import Ask, Outcome
from benchmarks.workloads import AgentPlan, fetch

_streamed: ContextVar[list[str]] = ContextVar("streamed")


async def _read(context: Any, events: AsyncIterable[Any]) -> None:
    streamed = _streamed.get()
    async for event in events:
        if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
            streamed.append(event.delta.content_delta)
        elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
            streamed.append(event.part.content)


def _build(plan: AgentPlan, server: str) -> Any:
    model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=plan.base_url(server), api_key="unused"))
    return Agent(model, name=plan.name, tools=[_as_tool(plan.delegate, server) if plan.delegate else Tool(fetch)])


def _as_tool(plan: AgentPlan, server: str) -> Any:
    agent = _build(plan, server)

    async def delegate(request: str) -> str:
        """Handles one request."""
        return str((await agent.run(request, event_stream_handler=_read)).output)

    return Tool(delegate, name=plan.name)


@asynccontextmanager
async def open_agent(plan: AgentPlan, server: str, folder: Path) -> AsyncIterator[Ask]:
    agent = _build(plan, server)

    async def ask(prompt: str, session: str | None) -> Outcome:
        _streamed.set([])
        result = await agent.run(prompt, event_stream_handler=_read)
        return Outcome(result.output, _streamed.get())

    yield ask
