"""The OpenAI Agents SDK, streamed, with no store and no tracing."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from openai import AsyncOpenAI

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from benchmarks.systems import Ask, Outcome
from benchmarks.workloads import AgentPlan, fetch

_MAX_TURNS = 20
_streamed: ContextVar[list[str]] = ContextVar("streamed")


def _read(event: Any) -> None:
    if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
        _streamed.get().append(event.data.delta)


async def _read_nested(nested: Any) -> None:
    _read(nested["event"])


def _build(plan: AgentPlan, server: str) -> Any:
    model = OpenAIChatCompletionsModel("m", AsyncOpenAI(base_url=plan.base_url(server), api_key="unused"))
    if plan.delegate:
        # The server calls a delegate with `request`, where `as_tool` by default takes `input`.
        tool = _build(plan.delegate, server).as_tool(
            plan.delegate.name,
            "Handles one request.",
            on_stream=_read_nested,
            on_stream_max_pending_events=None,
            parameters=_Request,
            input_builder=lambda options: options["params"]["request"],
        )
    else:
        tool = function_tool(fetch)
    return Agent(name=plan.name, model=model, tools=[tool])


@dataclass
class _Request:
    request: str


@asynccontextmanager
async def open_agent(plan: AgentPlan, server: str, folder: Path) -> AsyncIterator[Ask]:
    set_tracing_disabled(True)
    agent = _build(plan, server)

    async def ask(prompt: str, session: str | None) -> Outcome:
        _streamed.set([])
        run = Runner.run_streamed(agent, prompt, max_turns=_MAX_TURNS)
        async for event in run.stream_events():
            _read(event)
        return Outcome(run.final_output, _streamed.get())

    yield ask
