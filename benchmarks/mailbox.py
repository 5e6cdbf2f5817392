"""What waiting costs: many sleeping runs, a long series of messages or approvals, and messages a second."""

import argparse
import asyncio
import sys
import tempfile
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.postgres import Postgres
from benchmarks.processes import actors
from greenroom import (
    END,
    START,
    Agent,
    Approve,
    Chain,
    ChatModel,
    Chunk,
    Context,
    Graph,
    Message,
    Operations,
    Runner,
    ToolCall,
    Usage,
    tool,
)
from greenroom.testing import ScriptedModel, call

SLEEPERS, MESSAGES, APPROVALS = 100_000, 1000, 500
MESSAGE_TARGET, APPROVAL_TARGET, RATE_TARGET, MEMORY_TARGET = 2.0, 1.3, 3.0, 1.05
# Each cost is the median of this many in a row.
WINDOW = 11
_SUBMITS_AT_ONCE = 500
Timer = Callable[[], float]


async def doze(until: float, ctx: Context) -> None:
    await ctx.sleep(datetime.fromtimestamp(until, UTC))


async def take_all(count: int, ctx: Context) -> int:
    return sum([await ctx.receive("n", int) for _ in range(count)])


async def take_one(left: int, ctx: Context) -> int:
    await ctx.receive("n", int)
    return left - 1


def again(left: int) -> str:
    return "take" if left else END


@tool(approval=True)
async def refund(order_id: str) -> str:
    """Pay money back."""
    return f"Refunded {order_id}."


class Refunder(ChatModel):
    """A model that always asks for a refund. It does not read the history, so its own cost stays out of the figures."""

    async def stream(self, messages: Sequence[Message]) -> AsyncGenerator[Chunk, None]:
        refund = ToolCall(f"call_{len(messages)}", "refund", '{"order_id": "A-1"}')
        yield Chunk(((0, refund),), finish_reason="tool_calls", usage=Usage(input_tokens=1, output_tokens=1))


async def relay(count: int) -> int:
    return count


def roots() -> list[Any]:
    loop = Graph(int, int, name="loop")
    loop.add_node("take", take_one, idempotent=True)
    loop.add_edge(START, "take")
    loop.add_branch("take", again, ["take", END])
    gated = Graph(int, int, name="gated")
    gated.add_node("take", relay)
    gated.add_edge(START, "take")
    gated.add_branch("take", again, ["take", END])
    clerk = Agent("clerk", Refunder(), description="Refunds.", tools=[refund], max_iterations=10**6)
    return [
        Chain(name="sleeper").then(doze, idempotent=True).compile(),
        Chain(name="function").then(take_all, idempotent=True).compile(),
        loop.compile(max_steps=10**6),
        gated.compile(max_steps=10**6, interrupt_before=["take"]),
        clerk,
        Agent("lead", ScriptedModel(call("clerk", request="Refund.")), tools=[clerk.as_tool()]),
    ]


async def _until_count(runner: Runner, count: int, **filters: Any) -> None:
    while await runner.count(**filters) < count:
        await asyncio.sleep(0.5)


async def _submit(store: str, count: int, until: float) -> None:
    """From a client that then closes, so that nobody follows the runs."""
    for start in range(0, count, _SUBMITS_AT_ONCE):
        async with Operations(store) as client:
            runs = [client.submit("sleeper", until) for _ in range(min(_SUBMITS_AT_ONCE, count - start))]
            await asyncio.gather(*(run.recorded() for run in runs))


def _actor_megabytes() -> float:
    """On the local host, the actors are this process."""
    found = actors(psutil.Process().children(recursive=True)) or [psutil.Process()]
    return float(sum(each.memory_info().rss for each in found) / 1e6)


async def sleepers(runner: Runner, count: int) -> bool:
    """As many runs that do not sleep come first. They warm the actors, and show how long the others must sleep."""
    async with runner.working():
        began = time.time()
        await _submit(runner.location, count, 0)
        await _until_count(runner, count, root="sleeper", status="completed")
        before, until = _actor_megabytes(), time.time() + 2 * (time.time() - began) + 5
        await _submit(runner.location, count, until)
        while (asleep := await runner.count(root="sleeper", status="waiting")) < count and time.time() < until:
            await asyncio.sleep(0.5)
        after = _actor_megabytes()
        await _until_count(runner, 2 * count, root="sleeper", status="completed")
    print(f"Actors: {before:.0f} MB with none asleep, {after:.0f} MB with {asleep:,} asleep")
    print(f"All {count:,} had woken and ended {time.time() - until:.1f} s after their time")
    return asleep == count and after <= MEMORY_TARGET * before


async def message_costs(runner: Runner, root: str, count: int, timer: Timer, *, put_away: bool) -> list[float]:
    """Each from its `send` until the run waits for the next. Only the measured ones wait for it to be put away."""
    run, costs = runner.run(count + 1, root=root), []
    waits = (event async for event in run if event.type == "waiting")
    await anext(waits)
    for number in range(count):
        while put_away and (number < 10 + WINDOW or number >= count - WINDOW):
            if (await runner.summary(run.id)).status == "waiting":
                break
            await asyncio.sleep(0.05)
        began = timer()
        await runner.send(run.id, "n", 1)
        await anext(waits)
        costs.append(timer() - began)
    await run.cancel()
    return costs


async def approval_costs(runner: Runner, root: str, count: int, timer: Timer) -> list[float]:
    """Each from its `resume` until the run has paused for the next."""
    result, costs = await runner.run(1 if root == "gated" else "Refund.", root=root), []
    for _ in range(count):
        began = timer()
        result = await runner.resume(result.run_id, {result.interrupts[0].id: Approve()})
        costs.append(timer() - began)
    await runner.cancel(result.run_id)
    return costs


def growth(label: str, costs: list[float], early: int) -> float:
    first, last = median(costs[early - WINDOW // 2 - 1 :][:WINDOW]), median(costs[-WINDOW:])
    print(
        f"{label}: {first * 1000:.1f} ms at {early}, {last * 1000:.1f} ms at {len(costs):,}, {last / first:.2f} times"
    )
    return last / first


async def rate(runner: Runner, mailboxes: int, count: int) -> float:
    """Messages a second, until all are received. Each run has one sender, who sends them one at a time."""

    async def fill(run_id: str) -> None:
        for _ in range(count):
            await runner.send(run_id, "n", 1)

    runs = [runner.run(count, root="function") for _ in range(mailboxes)]
    await asyncio.gather(*(run.recorded() for run in runs))
    began = time.perf_counter()
    await asyncio.gather(*(fill(run.id) for run in runs))
    assert [(await run).output for run in runs] == [count] * mailboxes
    return mailboxes * count / (time.perf_counter() - began)


async def peer_rate(python: str, url: str, mailboxes: int, count: int) -> float:
    command = "-m", "benchmarks.systems.dbos_mailbox", url, str(mailboxes), str(count)
    peer = await asyncio.create_subprocess_exec(python, *command, stdout=asyncio.subprocess.PIPE)
    printed, _ = await peer.communicate()
    if peer.returncode:
        raise RuntimeError("DBOS did not run. Install benchmarks/requirements.txt for the Python that --peers names.")
    return float(printed.split()[-1])


async def measure(options: argparse.Namespace, sqlite: str) -> bool:
    timer, met = time.process_time if options.cpu else time.perf_counter, True
    messages, approvals = (max(int(each * options.scale), 3 * WINDOW) for each in (MESSAGES, APPROVALS))
    async with Runner(roots(), store=sqlite, host=options.host) as runner:
        if "sleepers" in options.parts:
            met &= await sleepers(runner, int(SLEEPERS * options.scale))
        for root in ("function", "loop") if "messages" in options.parts else ():
            for put_away in False, True:
                costs = await message_costs(runner, root, messages, timer, put_away=put_away)
                ratio = growth(f"A message to a {root}, {'put away' if put_away else 'in memory'}", costs, 10)
                met &= ratio <= MESSAGE_TARGET
        for root, label in {"gated": "a graph", "clerk": "an agent", "lead": "a sub-agent"}.items():
            if "approvals" in options.parts:
                costs = await approval_costs(runner, root, approvals, timer)
                met &= growth(f"An approval in {label}", costs, approvals // 5) <= APPROVAL_TARGET
    if "rate" in options.parts:
        with Postgres() as server:
            for mailboxes, count in (1, messages), (20, messages // 5):
                async with Runner(roots(), store=server.url, host=options.host) as runner:
                    await rate(runner, mailboxes, 10)
                    own = await rate(runner, mailboxes, count)
                peer = await peer_rate(options.peers, server.url, mailboxes, count)
                print(f"Messages a second to {mailboxes} at once: {own:.0f}, DBOS {peer:.0f}, {own / peer:.1f} times")
                met &= own >= RATE_TARGET * peer
    return met


def main() -> int:
    parts = ["sleepers", "messages", "approvals", "rate"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mailbox", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--host", choices=["ray", "local"], default="ray")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every count")
    parser.add_argument("--cpu", action="store_true", help="give costs in this process's CPU time, for --host local")
    parser.add_argument("--peers", default=".venv-bench/bin/python", help="a Python that has DBOS")
    with tempfile.TemporaryDirectory() as folder:
        return int(not asyncio.run(measure(parser.parse_args(), str(Path(folder, "runs.db")))))


if __name__ == "__main__":
    sys.exit(main())
