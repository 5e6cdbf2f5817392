"""Runs in each state that format 1 told in a way of its own, and the programs behind them.

Only the last version of format 1 can write this fixture: run this file with that version on the path.
"""

import asyncio
import json
import operator
import sqlite3
import tempfile
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated
from unittest.mock import patch

import msgpack
from pydantic import AfterValidator, BaseModel

from greenroom import (
    END,
    START,
    Agent,
    Approve,
    Chain,
    Completed,
    Context,
    Expired,
    FileError,
    Graph,
    InvalidInput,
    Limits,
    Middleware,
    Redact,
    Reject,
    Runner,
    SequentialAgent,
    ToolCall,
    tool,
)
from greenroom.schema.messages import Message
from greenroom.stores.tables import FORMAT
from greenroom.testing import Attempts, Drop, ScriptedModel, Wait, call

FIXTURE = Path(__file__).with_name("states_1.sql")
# What that version read from the fixture.
READINGS = FIXTURE.with_suffix(".json")
effects: list[str] = []


def step(ctx, name, effect=None):
    return ctx.step(name, lambda: effects.append(effect or name) or effect or name)


def clerk(name, tools, calls, **options):
    def decide(said):
        return calls if said[-1].role == "user" else "|".join(each.text for each in said[-1].tool_results)

    return Agent(name, ScriptedModel(decide), tools=tools, **options)


def node(function, **options):
    return Chain(str, str, name=function.__name__).then(function, **options).compile()


@tool(approval=True)
async def pay(amount: int) -> str:
    effects.append(f"pay {amount}")
    return f"paid {amount}"


@tool(timeout=0.05)
async def hang(case: int = 0) -> str:
    effects.append(f"hang {case}")
    return await asyncio.Future()


@tool(idempotent=True)
async def scribble(ctx: Context) -> str:
    await ctx.files.write("log", "x")
    ctx.emit("scribbled")
    return await step(ctx, "log", "tool's log")


class Checks(Middleware):
    async def after_tool(self, call, result, ctx):
        await step(ctx, "log", "hook's log")
        await ctx.files.write("log", "x")
        await ctx.files.edit("log", "x", "xx")
        await ctx.ask("Sure?")
        await ctx.ask("Quite sure?")
        await step(ctx, "log", "hook's last log")


class Signs(Middleware):
    async def before_agent(self, setup, ctx):
        await step(ctx, "open")

    async def after_agent(self, output, ctx):
        return f"{output} {await step(ctx, 'stamp')} {await ctx.ask('Signed?')}"


class Excuses(Middleware):
    async def on_error(self, error, ctx):
        return "sorry"


class Bill(BaseModel):
    total: Decimal
    due: date
    lines: tuple[int, ...]


def even(number):
    if number % 2:
        raise ValueError("odd")
    return number


async def asking(text: str, ctx: Context) -> str:
    bill = Bill(total=Decimal("1.50"), due=date(2020, 1, 2), lines=(1, 2))
    await ctx.files.write("tally", await ctx.files.read("tally") + "|")
    await ctx.files.delete("draft")
    with suppress(FileError):
        await ctx.files.delete("draft")
    idea = await ScriptedModel(lambda said: effects.append("generate") or "idea").generate([Message.user(text)])
    with suppress(Expired):
        await ctx.ask("Anybody?", expires_in=0.001)
    paid = [await step(ctx, "pay", f"pay {number}") for number in range(2)]
    count = await ctx.ask(bill, Annotated[int, AfterValidator(even)], state=bill)
    return f"{idea.text} {paid} {count} {ctx.saved(Bill) == bill} {await ctx.files.read('tally')}"


async def out_of_turn(text: str, ctx: Context) -> str:
    first, second = step(ctx, "pay", "first"), step(ctx, "pay", "second")
    return " ".join([await second, await first, await ctx.ask("Done?")])


def renamed(name="new"):
    async def renamed(text: str, ctx: Context) -> str:
        return f"{await step(ctx, name)} {await ctx.ask('Done?')}"

    return node(renamed)


payer = clerk("payer", [pay], [call("pay", amount=1)])


async def caller(text: str) -> str:
    effects.append("caller")
    return await payer.invoke(text)


async def flaky(text: str) -> str:
    if "broken" in effects:
        raise InvalidInput("Not now.")
    return "mended"


async def failing(text: str) -> str:
    effects.append("failing")
    return await node(flaky, idempotent=True).invoke(text)


@dataclass
class Tally:
    names: Annotated[list[str], operator.add] = field(default_factory=list)


def dag():
    async def inside(text: str, ctx: Context) -> str:
        seen = len(ctx.state.names)
        ctx.state.names.append("inside")
        return f"{seen} {await ctx.ask('Go on?')}"

    async def spell(text: str) -> AsyncIterator[str]:
        yield "a"
        yield "b"

    async def read(chunks: AsyncIterator[str], ctx: Context) -> str:
        ctx.state.names.append("read")
        return f"{[each async for each in chunks]} {await ctx.ask('Read?')}"

    async def report(given: dict[str, str], ctx: Context) -> str:
        return f"{given['part']} {given['read']} {ctx.state.names}"

    graph = Graph(str, str, name="dag", state=Tally).add_node("spell", spell).add_node("report", report)
    graph.add_node("part", Chain(str, str, state=Tally, name="part").then(inside).compile(), output_key="part")
    graph.add_node("read", read, output_key="read")
    for source, target in [(START, "part"), (START, "spell"), ("spell", "read"), ("read", "report")]:
        graph.add_edge(source, target)
    return graph.add_edge("part", "report").add_edge("report", END).compile("dag")


def team():
    first = Agent("first", ScriptedModel("one"), output_key="draft")
    lead = Agent("lead", ScriptedModel(lambda said: call("transfer_to_first")), subagents=[first])
    return SequentialAgent("team", [lead, payer])


def hosted():
    request = ToolCall("h", "wipe", "{}", provider={"responses": {"type": "mcp_approval_request"}})
    return Agent("hosted", ScriptedModel(request, ["wip", Drop()]))


def talker(release=None):
    def decide(said):
        if said[-1].text == "hold" and release:
            return Attempts(["void", Drop()], ["half ", Wait(release)])
        return call("pay", amount=1) if said[-1].text == "pay" else " / ".join(each.text for each in said)

    return Agent("talker", ScriptedModel(decide), tools=[pay])


PROGRAMS = {
    "approvals": clerk(
        "approvals", [pay], [call("pay", amount=number) for number in range(4)], middleware=[Redact("secret")]
    ),
    "lost": clerk("lost", [hang], [call("hang", case=number) for number in range(4)]),
    "review": clerk("review", [hang], [call("hang")], middleware=[Checks()]),
    "held": clerk("held", [scribble], [call("scribble")], middleware=[Checks()]),
    "closing": clerk("closing", [], [call("absent")], middleware=[Signs()]),
    "fallback": Agent("fallback", ScriptedModel(InvalidInput("No.")), middleware=[Excuses()]),
    "asking": node(asking),
    "out_of_turn": node(out_of_turn),
    "renamed": renamed(),
    "caller": node(caller),
    "failing": node(failing),
    "dag": dag(),
    "team": team(),
    "hosted": hosted(),
    "talker": talker(),
}


async def readings(runner):
    """By run, what a user can see of it."""

    async def read(run_id):
        run = runner.attach(run_id)
        events = [f"{each.cursor} {each.type}" async for each in run]
        result = await run
        return {
            "status": result.status,
            "events": ", ".join(events),
            "usage": list(result.usage.counts())[:6],  # Those that format 1 had.
            "interrupts": [each.id for each in result.interrupts],
            "messages": [
                " ".join([each.text, *(told.text for told in each.tool_results)])
                for each in await runner.messages(run_id)
            ],
            "files": await runner.files(run_id),
        }

    return {each.run_id: await read(each.run_id) for each in await runner.runs()}


async def write_runs(path):
    @asynccontextmanager
    async def started(name, root=None, text="go", **options):
        async with Runner(root or PROGRAMS[name], store=path, host="local", version="7") as runner:
            await runner.run(text, run_id=name, **options)
            yield runner

    async def answer(runner, run_id, *answers):
        waiting = sorted(await runner.interrupts(run_id), key=lambda each: each.address)
        await runner.resume(run_id, {each.id: given for each, given in zip(waiting, answers, strict=False)})

    async with started("dag") as runner:
        (waiting,) = (each for each in await runner.interrupts("dag") if each.info == "Read?")
        await runner.resume("dag", {waiting.id: "yes"})
    for name in "closing", "fallback", "out_of_turn", "caller", "team":
        # Snapshots are otherwise rare.
        with patch("greenroom.compose.scheduler.SNAPSHOT_ROUNDS", 1 if name == "closing" else 50):
            async with started(name):
                pass
    async with started("approvals", limits=Limits(tool_calls=1)) as runner:
        await runner.resume("approvals", limits=Limits(tool_calls=9))
        await answer(runner, "approvals", Approve(by=7), Approve({"amount": 9}), Reject("A secret."))
    async with started("lost") as runner:
        await answer(runner, "lost", Completed("seen"), Reject("No."))
        # As a worker does that outlived its coordinator.
        late = min(await runner.interrupts("lost"), key=lambda each: each.address)
        result = {"call_id": "call_0_2", "name": "hang", "content": [{"type": "text", "text": "late"}]}
        packed = msgpack.packb({"kind": "late", "body": {"value": result}})
        await runner.store.answer((await runner.store.find("default", "lost")).key, {late.id: packed})
        await runner.resume("lost")
    async with started("review") as runner:
        await answer(runner, "review", Completed("seen"))
        await answer(runner, "review", "yes")
    async with started("held") as runner:
        await answer(runner, "held", "yes")
    async with started("asking", files={"tally": "|", "draft": ""}) as runner:
        while (await runner.resume("asking")).interrupts[0].info == "Anybody?":
            pass
        await answer(runner, "asking", 3)
    async with started("renamed", renamed("old")), Runner(renamed(), store=path, host="local") as runner:
        await answer(runner, "renamed", "yes")
    effects.append("broken")
    async with started("failing"), started("hosted") as runner:
        await answer(runner, "hosted", Approve())
    async with started("talker", talker(release := threading.Event()), "pay", session="steered") as runner:
        await (await runner.steer("steered", "Be brief."))
        await answer(runner, "talker", Approve())
        await runner.fork("talker", at=4, fork_id="fork")
        for run_id in "cancelled", "on_hold":
            run = runner.run("hold", run_id=run_id, session=run_id)
            async for event in run:
                if event.type == "text" and "half" in event.text:
                    break
            await runner.steer(run_id, "Unread.")
            await (runner.cancel(run_id) if run_id == "cancelled" else runner.pause(run_id, timeout=0.01))
        release.set()
        READINGS.write_text(json.dumps(await readings(runner), indent=1, sort_keys=True) + "\n")


async def write_fixture():
    assert FORMAT == 1
    with tempfile.TemporaryDirectory() as folder:
        await write_runs(path := Path(folder, "runs.db"))
        with closing(sqlite3.connect(path)) as database:
            FIXTURE.write_text("\n".join(database.iterdump()) + "\n")


if __name__ == "__main__":
    asyncio.run(write_fixture())
