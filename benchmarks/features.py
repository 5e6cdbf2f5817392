"""Time each feature at two sizes, on both stores, to find any that is slow or grows faster than its work."""

import argparse
import asyncio
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

from benchmarks.postgres import Postgres
from benchmarks.systems.bare_loop import open_session
from benchmarks.workloads import expect
from greenroom import (
    Agent,
    AnthropicChat,
    ChatModel,
    GeminiChat,
    MCPServer,
    Message,
    OpenAIChat,
    OpenAIResponses,
    Operations,
    Result,
    Runner,
    ToolCall,
    tool,
)
from greenroom.server import create_app, serving
from greenroom.testing import ScriptedModel, ScriptedServer, call

GROWTH = 10
# Ten times the work may take this much longer before it is reported. Shorter times are mostly noise.
MOST_GROWTH, SHORTEST_JUDGED = 15, 0.2
_KEY, _AT_ONCE = "the-key-of-the-benchmark", 100
_ECHO_SERVER = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("echo", log_level="ERROR")
@server.tool()
async def echo(text: str) -> str:
    return text
server.run()
"""
Timed = AsyncIterator[tuple[str, Callable[[], Awaitable[object]]]]
"""Named pieces of work, each of which is timed and finished before the next is asked for."""


def prose(words: int) -> str:
    return " ".join(random.choices(["the", "naïve", "order", '"A-17"', "was", "späť", "返金", "late.\n"], k=words))


@tool(approval=True)
async def refund(order: str) -> str:
    """Pay money back."""
    return order


async def echo(text: str) -> str:
    """Give the text back."""
    return text


def _answer(messages: Sequence[Message]) -> str | ToolCall:
    return prose(80) if messages[-1].role == "tool" else call("echo", text=messages[-1].text)


def length(row: object, result: Result[str]) -> float:
    return len(result.output)


def roots() -> list[Agent[str]]:
    server = MCPServer("echo", command=[sys.executable, "-c", _ECHO_SERVER], scope="shared")
    return [
        Agent("clerk", ScriptedModel(_answer), tools=[echo]),
        Agent("cashier", ScriptedModel(call("refund", order="A-17"), "Done."), tools=[refund]),
        Agent("remote", ScriptedModel(_answer), tools=[server]),
    ]


async def _each(count: int, work: Callable[[int], Awaitable[object]]) -> None:
    for start in range(0, count, _AT_ONCE):
        await asyncio.gather(*map(work, range(start, min(start + _AT_ONCE, count))))


async def _drain(items: AsyncIterator[object]) -> None:
    async for _ in items:
        pass


async def working(runner: Runner, size: int) -> Timed:
    """These also fill the store for the rest."""
    rows = partial(map, prose, [40] * size)

    async def submitted() -> None:
        async with runner.working(), Operations(runner.location) as client:
            await _each(size, lambda _: client.submit("clerk", prose(40)))

    async def detached() -> None:
        async with runner.working(scorers=[length]):
            await runner.map(rows(), job_id="b", root="clerk", score=length).detach()
            while (await runner.job("b")).state != "finished":
                await asyncio.sleep(0.1)

    async def turns() -> None:
        for _ in range(size // 10):
            await runner.run(prose(40), session="long", root="clerk")

    await runner.run("Start the server.", root="remote")
    yield "runs", lambda: _each(size, lambda number: runner.run(prose(40), session=f"s{number}", root="clerk"))
    yield "runs with an MCP call", lambda: _each(size, lambda _: runner.run(prose(40), root="remote"))
    yield "runs that pause", lambda: _each(size, lambda _: runner.run(prose(40), root="cashier"))
    yield "runs through a worker", submitted
    yield "job", lambda: _drain(aiter(runner.map(rows(), job_id="plain", root="clerk")))
    yield "scored job", lambda: _drain(aiter(runner.map(rows(), job_id="a", root="clerk", score=length)))
    yield "scored job through a worker", detached
    yield "a session of a tenth as many turns", turns


async def from_python(runner: Runner, size: int) -> Timed:
    (last,) = await runner.runs(session="long", limit=1)
    yield "list runs", runner.runs
    yield "list failed runs", lambda: runner.runs(status="failed")
    yield "search runs", lambda: runner.runs(text="nowhere")
    yield "list sessions", runner.sessions
    yield "inbox", runner.interrupts
    yield "usage", runner.usage
    yield "history", lambda: runner.history("long")
    yield "trajectory", lambda: runner.trajectory(last.run_id)
    yield "fork", lambda: runner.fork(last.run_id, at=1)
    yield "report", lambda: runner.report("a")
    yield "compare", lambda: runner.compare("a", "b")
    yield "job's items", lambda: _drain(runner.job_items("a"))


async def from_rest(runner: Runner, size: int) -> Timed:
    async def get(path: str) -> None:
        headers = {"Authorization": f"Bearer {_KEY}"}
        async with http.get(f"{url}/api/{path}", headers=headers, raise_for_status=True) as response:
            await response.read()

    async with serving(create_app(runner, {_KEY: "default"})) as url, open_session() as http:
        await get("root")
        for path in (
            *("runs?previews=true", "runs?text=nowhere", "inbox", "sessions", "sessions/long/turns", "usage"),
            *("jobs", "jobs/a", "jobs/a/rows", "jobs/a/failures", "jobs/a/compare/b"),
        ):
            yield f"GET {path}", partial(get, path)


async def from_command_line(runner: Runner, size: int) -> Timed:
    for line in (
        *("runs", "inbox", "jobs a", "compare a b", "export a", "export a --format atif", "export a --format parquet"),
        "answer --tool refund --approve --yes",
    ):
        command = [sys.executable, "-m", "greenroom", *line.split(), "--store", runner.location]
        run = partial(subprocess.run, command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
        yield f"greenroom {line}", partial(asyncio.to_thread, run)


async def pruning(runner: Runner, size: int) -> Timed:
    counts = [await runner.count(status=status) for status in ("failed", "paused")]
    expect("failed and paused runs", counts, [0, 0])
    expect("scored rows", [(await runner.report(job)).scores["score"].rows for job in "ab"], [size] * 2)
    yield "prune", lambda: runner.prune(timedelta())


async def on_store(store: str, size: int, host: str) -> dict[str, float]:
    seconds = {}
    async with Runner(roots(), store=store, host="ray" if host == "ray" else "local") as runner:
        # One garbage collection can take longer than a read, so each of those is the best of three.
        for features, tries in (working, 1), (from_python, 3), (from_rest, 3), (from_command_line, 1), (pruning, 1):
            async for name, work in features(runner, size):
                seconds[name] = min([await _timed(work) for _ in range(tries)])
    return seconds


async def _timed(work: Callable[[], Awaitable[object]]) -> float:
    began = time.perf_counter()
    await work()
    return time.perf_counter() - began


async def providers(size: int) -> dict[str, float]:
    """The CPU of one call, with a tenth as many messages of history and words of reply. The server has a thread."""
    history = [(Message.assistant if number % 2 else Message.user)(prose(100)) for number in range(size // 10 | 1)]
    seconds = {}
    with ScriptedServer(lambda _: prose(size // 10)) as server:
        for kind in OpenAIChat, OpenAIResponses, AnthropicChat, GeminiChat:
            model: ChatModel = kind("m", base_url=server.url, api_key="unused")
            await model.generate([Message.user("Connect.")])
            began = time.thread_time()
            await model.generate(history)
            seconds[f"{kind.__name__}, CPU"] = time.thread_time() - began
    return seconds


@contextmanager
def empty_store(kind: str) -> Iterator[str]:
    if kind == "postgres":
        with Postgres() as server:
            yield server.url
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield str(Path(folder, "runs.db"))


def report(title: str, small: dict[str, float], large: dict[str, float]) -> bool:
    print(f"\n| {title} | ms | ms at {GROWTH} times the size | growth |\n|---|---|---|---|")
    steep = [name for name in small if large[name] > max(MOST_GROWTH * small[name], SHORTEST_JUDGED)]
    for name in small:
        growth = f"{large[name] / small[name]:.1f}{', TOO STEEP' * (name in steep)}"
        print(f"| {name} | {small[name] * 1000:,.1f} | {large[name] * 1000:,.1f} | {growth} |", flush=True)
    return not steep


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument("--size", type=int, default=500, help="the smaller number of runs or rows of each kind")
    parser.add_argument("--stores", nargs="*", choices=["sqlite", "postgres"], default=["sqlite", "postgres"])
    parser.add_argument("--host", choices=["ray", "local"], default="ray")
    options = parser.parse_args()
    sizes = options.size, options.size * GROWTH
    met = report("providers", *(asyncio.run(providers(size)) for size in sizes))
    for kind in options.stores:
        figures = []
        for size in sizes:
            with empty_store(kind) as store:
                figures.append(asyncio.run(on_store(store, size, options.host)))
        met &= report(kind, *figures)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
