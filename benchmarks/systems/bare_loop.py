"""No framework, store or validation: a tool loop on aiohttp. The peers that have no agent of their own build on it."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
import aiosqlite

from benchmarks.systems import Ask, Outcome
from benchmarks.workloads import CHAIN_NODES, AgentPlan, fetch

Json = dict[str, Any]


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


async def ask_model(
    http: aiohttp.ClientSession, server: str, plan: AgentPlan, messages: list[Json], streamed: list[str]
) -> Json:
    """The model's reply. Its words are added to `streamed` as they come."""
    tools = [{"type": "function", "function": {"name": plan.callees[0], "parameters": {"type": "object"}}}]
    body = {"model": "m", "stream": True, "messages": messages, "tools": tools}
    words: list[str] = []
    calls: dict[int, Json] = {}
    async for delta in _deltas(http, plan.base_url(server), body):
        if word := delta.get("content"):
            words.append(word)
            streamed.append(word)
        for fragment in delta.get("tool_calls", ()):
            if (call := calls.setdefault(fragment.pop("index"), fragment)) is not fragment:
                call["function"]["arguments"] += fragment["function"]["arguments"]
    return {"role": "assistant"} | ({"tool_calls": list(calls.values())} if calls else {"content": "".join(words)})


async def _deltas(http: aiohttp.ClientSession, url: str, body: Json) -> AsyncIterator[Json]:
    rest = b""
    async with http.post(f"{url}/chat/completions", json=body, raise_for_status=True) as response:
        async for received in response.content.iter_any():
            *events, rest = (rest + received).split(b"\n\n")
            for event in events:
                if event != b"data: [DONE]":
                    for choice in json.loads(event.removeprefix(b"data: "))["choices"]:
                        yield choice["delta"]


async def tool_loop(
    messages: list[Json], ask: Callable[[list[Json]], Awaitable[Json]], execute: Callable[[Json], Awaitable[str]]
) -> str:
    """Add to `messages` until the model answers. `execute` is given a call's arguments."""
    while True:
        messages.append(reply := await ask(messages))
        if not (calls := reply.get("tool_calls")):
            return str(reply["content"])
        results = await asyncio.gather(*(execute(json.loads(call["function"]["arguments"])) for call in calls))
        for call, result in zip(calls, results, strict=True):
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


def user(prompt: str) -> Json:
    return {"role": "user", "content": prompt}


@asynccontextmanager
async def open_agent(plan: AgentPlan, server: str, folder: Path) -> AsyncIterator[Ask]:
    async def run(plan: AgentPlan, messages: list[Json], streamed: list[str]) -> str:
        def execute(arguments: Json) -> Awaitable[str]:
            return run(plan.delegate, [user(arguments["request"])], streamed) if plan.delegate else fetch(**arguments)

        return await tool_loop(messages, lambda said: ask_model(http, server, plan, said, streamed), execute)

    async def ask(prompt: str, session: str | None) -> Outcome:
        streamed: list[str] = []
        (messages := sessions[session] if session else []).append(user(prompt))
        return Outcome(await run(plan, messages, streamed), streamed)

    sessions: dict[str, list[Json]] = defaultdict(list)
    async with open_session() as http:
        yield ask


@asynccontextmanager
async def open_chain(folder: Path) -> AsyncIterator[Callable[[], Awaitable[int]]]:
    """The least that a chain can do if each node's input is durable before the node starts: one commit of one row."""

    async def count() -> int:
        total = 0
        for _ in range(CHAIN_NODES):
            await database.execute_fetchall("INSERT INTO outputs VALUES (?)", [total := total + 1])
        return total

    async with aiosqlite.connect(folder / "runs.db", isolation_level=None) as database:
        await database.executescript("PRAGMA page_size = 1024; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
        await database.execute_fetchall("CREATE TABLE outputs (value)")
        yield count
