"""LangGraph at the same durability: each step is in SQLite before the next begins."""

import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from typing import Any, TypedDict

from langchain.agents import create_agent
from langchain_core.messages import AIMessageChunk
from langchain_core.tools import BaseTool, tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph
from pydantic import SecretStr

from benchmarks.systems import Ask, Outcome
from benchmarks.workloads import CHAIN_NODES, AgentPlan, fetch


def _build(plan: AgentPlan, server: str, saver: AsyncSqliteSaver | None = None) -> Any:
    model = ChatOpenAI(model="m", base_url=plan.base_url(server), api_key=SecretStr("unused"), stream_usage=True)
    tools = [_as_tool(plan.delegate, server) if plan.delegate else tool(fetch)]
    return create_agent(model, tools, checkpointer=saver, name=plan.name)


def _as_tool(plan: AgentPlan, server: str) -> BaseTool:
    agent = _build(plan, server)  # With no saver of its own, it uses its caller's.

    @tool(plan.name)
    async def delegate(request: str) -> str:
        """Handles one request."""
        state = await agent.ainvoke({"messages": [("user", request)]})
        return str(state["messages"][-1].content)

    return delegate


@asynccontextmanager
async def open_agent(plan: AgentPlan, server: str, folder: Path) -> AsyncIterator[Ask]:
    async with AsyncSqliteSaver.from_conn_string(str(folder / "runs.db")) as saver:
        agent = _build(plan, server, saver)

        async def ask(prompt: str, session: str | None) -> Outcome:
            answer, streamed = [], []
            async for namespace, (message, _) in agent.astream(
                {"messages": [("user", prompt)]},
                {"configurable": {"thread_id": session or uuid.uuid4().hex}},
                stream_mode="messages",
                subgraphs=True,
                durability="sync",
            ):
                if isinstance(message, AIMessageChunk) and isinstance(message.content, str):
                    streamed.append(message.content)
                    if not namespace:
                        answer.append(message.content)
            return Outcome("".join(answer), streamed)

        yield ask


class _Count(TypedDict):
    count: int


@asynccontextmanager
async def open_chain(folder: Path | None) -> AsyncIterator[Callable[[], Awaitable[int]]]:
    async def add_one(state: _Count) -> _Count:
        return {"count": state["count"] + 1}

    builder = StateGraph(_Count).add_sequence([(f"n{number}", add_one) for number in range(CHAIN_NODES)])
    builder.add_edge(START, "n0")
    async with AsyncSqliteSaver.from_conn_string(str(folder / "runs.db")) if folder else nullcontext() as saver:
        graph = builder.compile(checkpointer=saver)

        async def count() -> int:
            config = {"configurable": {"thread_id": uuid.uuid4().hex}, "recursion_limit": 2 * CHAIN_NODES}
            if not saver:
                return int((await graph.ainvoke({"count": 0}, config))["count"])
            states = [
                each async for each in graph.astream({"count": 0}, config, stream_mode="values", durability="sync")
            ]
            return int(states[-1]["count"])

        yield count
