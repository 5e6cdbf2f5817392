"""Greenroom with its defaults: SQLite, every step durable, every event read."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Literal

from benchmarks.systems import Ask, Outcome
from benchmarks.workloads import AgentPlan, fetch
from greenroom import Agent, OpenAIChat, Runner, tool


def _build(plan: AgentPlan, server: str) -> Agent[str]:
    model = OpenAIChat("m", base_url=plan.base_url(server), api_key="unused")
    tools = [_build(plan.delegate, server).as_tool() if plan.delegate else tool(fetch)]
    return Agent(plan.name, model, description="Handles one request.", tools=tools)


@asynccontextmanager
async def open_agent(plan: AgentPlan, server: str, folder: Path, host: Literal["ray", "local"]) -> AsyncIterator[Ask]:
    async with Runner(_build(plan, server), store=str(folder / "runs.db"), host=host) as runner:

        async def ask(prompt: str, session: str | None) -> Outcome:
            run = runner.run(prompt, session=session)
            streamed = [event.text async for event in run if event.type == "text"]
            return Outcome((await run).output, streamed)

        yield ask
