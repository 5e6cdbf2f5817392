"""Greenroom with its defaults: SQLite, every step durable, every event read."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal

from benchmarks.systems import Ask, Outcome, RunJob
from benchmarks.workloads import CHAIN_NODES, ROW, AgentPlan, Variant, fetch, row_prompt, slow_fetch
from greenroom import Agent, Chain, DeepAgent, OpenAIChat, Runner, Tool, tool
from greenroom.agents.middleware import Redact

Host = Literal["ray", "local"]
_CARD_NUMBER = r"\b\d{4}(?: \d{4}){3}\b"
_KEY = "the-key-of-the-benchmark"


def build(plan: AgentPlan, server: str, variant: Variant = "plain", name: str = "") -> Agent[str]:
    model = OpenAIChat("m", base_url=plan.base_url(server), api_key="unused")
    tools: list[Tool] = [_fetch_tool(variant)]
    if plan.delegate:
        tools = [build(plan.delegate, server, variant, callee).as_tool() for callee in dict.fromkeys(plan.callees)]
    kind, middleware = DeepAgent if variant == "deep agent" else Agent, [Redact(_CARD_NUMBER)] * (variant == "redact")
    return kind(name or plan.name, model, description="Handles one request.", tools=tools, middleware=middleware)


def _fetch_tool(variant: Variant) -> Tool:
    if variant == "timed tool":
        return tool(slow_fetch, name="fetch", timeout=30)
    return tool(slow_fetch if variant == "slow tool" else fetch, name="fetch")


@asynccontextmanager
async def open_agent(
    plan: AgentPlan, server: str, folder: Path, host: Host, variant: Variant = "plain"
) -> AsyncIterator[Ask]:
    async def ask(prompt: str, session: str | None) -> Outcome:
        run = runner.run(prompt, session=session)
        streamed = [event.text async for event in run if event.type == "text"]
        return Outcome((await run).output, streamed)

    async with Runner(build(plan, server, variant), store=str(folder / "runs.db"), host=host) as runner:
        if variant == "rest":
            async with _served(runner) as ask_over_rest:
                yield ask_over_rest
        else:
            yield ask


@asynccontextmanager
async def _served(runner: Runner[Any, str]) -> AsyncIterator[Ask]:
    """The client shares the server's process, so it does little: it parses only the events that hold text."""
    # Here, so that a cold start does not pay for them.
    from benchmarks.systems.bare_loop import open_session
    from greenroom.server import create_app, serving

    async def ask(prompt: str, session: str | None) -> Outcome:
        headers = {"Authorization": f"Bearer {_KEY}", "Accept": "text/event-stream"}
        async with http.post(f"{url}/api/runs", json={"input": prompt}, headers=headers) as response:
            response.raise_for_status()
            events = (await response.text()).split("\n\n")
        streamed = [json.loads(each.partition("data: ")[2])["text"] for each in events if "event: text\n" in each]
        return Outcome("".join(streamed), streamed)

    app = create_app(runner, {_KEY: "default"}, requests_per_minute=10**9)
    async with serving(app) as url, open_session() as http:
        yield ask


@asynccontextmanager
async def open_chain(
    folder: Path | None, host: Host, variant: Variant = "plain"
) -> AsyncIterator[Callable[[], Awaitable[int]]]:
    async def add_one(count: int) -> int:
        return count + 1

    chain = Chain(int, int)
    for _ in range(CHAIN_NODES):
        chain.then(add_one, idempotent=variant == "idempotent")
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


@asynccontextmanager
async def open_job(server: str, folder: Path, host: Host) -> AsyncIterator[RunJob]:
    async def run(rows: int) -> AsyncIterator[tuple[int, str]]:
        async for item in runner.map(map(row_prompt, range(1, rows + 1)), job_id="rows"):
            yield item.number, item.result.output

    async with Runner(build(ROW, server), store=folder / "runs.db", host=host) as runner:
        yield run
