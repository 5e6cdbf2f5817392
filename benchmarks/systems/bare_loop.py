"""No framework, store or validation: a loop on the openai package's raw path and aiohttp transport."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Any

import httpx2
import openai

from benchmarks.systems import Ask, Outcome
from benchmarks.workloads import AgentPlan, fetch


async def _deltas(client: openai.AsyncOpenAI, url: str, body: dict[str, Any]) -> AsyncIterator[dict[str, Any]]:
    response = await client.post(
        f"{url}/chat/completions",
        content=json.dumps(body).encode(),
        cast_to=httpx2.Response,
        stream=True,
        options={"security": {"bearer_auth": True}},
    )
    rest = b""
    async with aclosing(response):
        async for received in response.aiter_bytes():
            *events, rest = (rest + received).split(b"\n\n")
            for event in events:
                if event != b"data: [DONE]":
                    for choice in json.loads(event.removeprefix(b"data: "))["choices"]:
                        yield choice["delta"]


async def _run(client: openai.AsyncOpenAI, server: str, plan: AgentPlan, prompt: str, streamed: list[str]) -> str:
    async def execute(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.loads(call["function"]["arguments"])
        if plan.delegate:
            result = await _run(client, server, plan.delegate, arguments["request"], streamed)
        else:
            result = await fetch(**arguments)
        return {"role": "tool", "tool_call_id": call["id"], "content": result}

    function = {"name": plan.delegate.name if plan.delegate else "fetch", "parameters": {"type": "object"}}
    messages: list[dict[str, Any]] = [{"role": "user", "content": prompt}]
    body = {
        "model": "m",
        "stream": True,
        "messages": messages,
        "tools": [{"type": "function", "function": function}],
    }
    while True:
        words: list[str] = []
        calls: dict[int, dict[str, Any]] = {}
        async for delta in _deltas(client, plan.base_url(server), body):
            if word := delta.get("content"):
                words.append(word)
                streamed.append(word)
            for fragment in delta.get("tool_calls", ()):
                if (call := calls.setdefault(fragment.pop("index"), fragment)) is not fragment:
                    call["function"]["arguments"] += fragment["function"]["arguments"]
        if not calls:
            return "".join(words)
        messages.append({"role": "assistant", "tool_calls": list(calls.values())})
        messages += await asyncio.gather(*map(execute, calls.values()))


@asynccontextmanager
async def open_agent(plan: AgentPlan, server: str, folder: Path) -> AsyncIterator[Ask]:
    transport = openai.DefaultAioHttpClient()
    async with openai.AsyncOpenAI(base_url=server, api_key="unused", http_client=transport) as client:

        async def ask(prompt: str, session: str | None) -> Outcome:
            streamed: list[str] = []
            return Outcome(await _run(client, server, plan, prompt, streamed), streamed)

        yield ask
