"""Greenroom with its defaults: SQLite, every step durable, every event read."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Literal

from benchmarks.systems import Ask, Outcome
from benchmarks.workloads import CHAIN_NODES, AgentPlan, fetch
from greenroom import Agent, Chain, OpenAIChat, Runner, tool


def build(plan: AgentPlan, server: str) -> Agent[str]:
    model = OpenAIChat("m", base_url=plan.base_url(server), api_key="unused")
    tools = [build(plan.delegate, server).as_tool() if plan.delegate else tool(fetch)]
    return Agent(plan.name, model, description="Handles one request.", tools=tools)


@asynccontextmanager
async def open_agent(plan: AgentPlan, server: str, folder: Path, host: Literal["ray", "local"]) -> AsyncIterator[Ask]:
    async with Runner(build(plan, server), store=str(folder / "runs.db"), host=host) as runner:

        async def ask(prompt: str, session: str | None) -> Outcome:
            run = runner.run(prompt, session=session)
            streamed = [event.text async for event in run if event.type == "text"]
            return Outcome((await run).output, streamed)

        yield ask


@asynccontextmanager
async def open_chain(folder: Path | None, host: Literal["ray", "local"]) -> AsyncIterator[Callable[[], Awaitable[int]]]:
    async def add_one(count: int) -> int:
        return count + 1

    chain = Chain(int, int)
    for _ in range(CHAIN_NODES):
        chain.then(add_one)
    compiled = chain.compile()
    if folder is None:
        yield lambda: compiled.invoke(0)
        return
    async with Runner(compiled, store=folder / "runs.db", host=host) as runner:

        async def count() -> int:
            async for _ in (run := runner.run(0)):
                pass
            return (await run).output

        yield count
