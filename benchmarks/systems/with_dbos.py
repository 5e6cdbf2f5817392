"""DBOS on a PostgreSQL of its own: the bare loop as an async workflow, in which each model call and tool is a step.

A sub-agent is a child workflow. It writes no events, which spares it the work that Greenroom does for its readers.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from dbos import DBOS

from benchmarks.postgres import Postgres
from benchmarks.systems import Ask, Outcome
from benchmarks.systems.bare_loop import Json, ask_model, open_session, tool_loop, user
from benchmarks.workloads import AgentPlan, fetch

# A connection for each run that works at once.
_POOL_SIZE = 50


@asynccontextmanager
async def open_agent(plan: AgentPlan, server: str, folder: Path) -> AsyncIterator[Ask]:
    @DBOS.step()
    async def model_step(plan: AgentPlan, messages: list[Json]) -> Json:
        return await ask_model(http, server, plan, messages, [])

    @DBOS.step()
    async def fetch_step(key: int) -> str:
        return await fetch(key)

    @DBOS.workflow()
    async def agent(plan: AgentPlan, prompt: str) -> str:
        async def execute(arguments: Json) -> str:
            return str(await (agent(plan.delegate, arguments["request"]) if plan.delegate else fetch_step(**arguments)))

        return await tool_loop([user(prompt)], lambda said: model_step(plan, said), execute)

    async def ask(prompt: str, session: str | None) -> Outcome:
        return Outcome(await agent(plan, prompt), [])

    with Postgres() as database:
        settings = {"system_database_url": database.url, "sys_db_pool_size": _POOL_SIZE, "log_level": "WARNING"}
        DBOS(config={"name": "benchmark", "enable_otlp": False, **settings})
        try:
            DBOS.launch()
            async with open_session() as http:
                yield ask
        finally:
            DBOS.destroy(destroy_registry=True)
