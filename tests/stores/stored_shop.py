"""The programs behind the stored-format fixture. Run this file to write the fixture again."""

import asyncio
import operator
import sqlite3
import tempfile
from contextlib import closing
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Annotated
from unittest.mock import patch

from greenroom import (
    Agent,
    Approve,
    Chain,
    Context,
    InvalidInput,
    Limits,
    Memory,
    Middleware,
    Operations,
    Runner,
    Sandbox,
    tool,
)
from greenroom.stores.tables import FORMAT
from greenroom.testing import ScriptedModel, call

FIXTURE = Path(__file__).with_name(f"format_{FORMAT}.sql")


def shop(note=lambda effect: None):
    def lookup() -> str:
        note("lookup")
        return "order " * 100

    @tool(approval=True)
    def refund() -> str:
        note("refund")
        return "refunded"

    async def confirm(ctx: Context) -> str:
        price = await ctx.step("price", lambda: note("price") or 7)
        return f"{price} {await ctx.ask('Which card?')}"

    def work(said):
        if said[-1].role == "user":
            return call("lookup")
        results = [each.text for each in said[-1].tool_results]
        return [call("refund"), call("confirm")] if len(results) == 1 else ", ".join(results)

    def lead(said):
        if said[-1].role == "tool":
            return said[-1].tool_results[0].text
        return call("clerk", request="go") if said[-1].text == "refund" else f"message {len(said)}"

    clerk = Agent("clerk", ScriptedModel(work), tools=[lookup, refund, confirm])
    return Agent("lead", ScriptedModel(lead), tools=[clerk.as_tool()])


@dataclass
class Books:
    entries: Annotated[list[Decimal], operator.add] = field(default_factory=list)


def books(note=lambda effect: None):
    """A graph with state, a workspace and a breakpoint."""

    async def enter(amount: Decimal, ctx: Context) -> Decimal:
        note("enter")
        if not amount:
            # Any other error would store a traceback, with the paths of whoever wrote the fixture.
            raise InvalidInput("Nothing to enter.")
        ctx.state.entries.append(1 / amount)
        ctx.emit("entered")
        await ctx.files.write("ledger.txt", "in")
        await ctx.files.edit("ledger.txt", "in", f"in {amount}")
        return amount

    async def close(amount: Decimal, ctx: Context) -> str:
        return f"{amount} {sum(ctx.state.entries)} {await ctx.files.read('ledger.txt')} {ctx.values.get('year')}"

    return Chain(Decimal, str, state=Books, name="books").then(enter).then(close).compile(interrupt_before=["close"])


class LastTwo(Middleware):
    async def before_model(self, messages, ctx):
        await ctx.files.write("seen.txt", messages[-1].text)
        return messages[-3:]


def diary():
    """An agent whose session is edited, and so gets recaps."""
    model = ScriptedModel(lambda said: " ".join(each.text for each in said if each.role == "user"))
    return Agent("diary", model, middleware=[LastTwo()])


def coder():
    """An agent that runs each message as a command in a sandbox."""
    model = ScriptedModel(
        lambda said: said[-1].tool_results[0].text if said[-1].role == "tool" else call("shell", command=said[-1].text)
    )
    return Agent("coder", model, tools=Sandbox().tools)


def butler():
    """An agent with a memory, whose one gated call is approved for the session."""

    @tool(approval=True)
    def ring() -> str:
        return "rung"

    calls = [call("ring"), call("add_memory", name="bell", text="rung")]
    model = ScriptedModel(lambda said: "done" if said[-1].role == "tool" else calls)
    return Agent("butler", model, tools=[ring], middleware=[Memory()])


async def write_other_tenants(path):
    async with Runner(butler(), store=path, host="local") as runner:
        (asked,) = (await runner.run("ring", run_id="asked", session="hall", tenant="house")).interrupts
        await runner.resume("asked", {asked.id: Approve(always=True)}, tenant="house")
        await runner.run("ring", run_id="unasked", session="hall", tenant="house")
    async with Runner(books(), store=path, host="local") as runner:
        options = {"tenant": "books", "values": {"year": "MMXX"}, "limits": Limits(tool_calls=1)}
        for run_id in "waiting", "answered", "cancelled":
            await runner.run(Decimal(4), run_id=run_id, **options)
        await runner.run(Decimal(0), run_id="failed", **options)
        await runner.cancel("cancelled", tenant="books", reason="Not wanted.")
    async with Operations(path) as operations:
        (halt,) = await operations.interrupts("answered", tenant="books")
        await operations.answer("answered", {halt.id: Approve({"entries": ["9"]}, by="ana")}, tenant="books")
    with patch("greenroom.core.journal.records.SESSION_SNAPSHOT_BYTES", 0):
        async with Runner(diary(), store=path, host="local") as runner:
            for day in "mon", "tue", "wed", "thu", "fri":
                await runner.run(day, run_id=day, session="week", tenant="diary")
            async for _ in runner.map(["row"], job_id="job", tenant="diary"):
                pass
        async with Runner(coder(), store=path, host="local") as runner:
            # A plain PATH keeps the folders of the machine that wrote this out of the shell's state.
            for command in "seq 300 > n; printf '\\0' > b", "ln -s b l; : > n", "export A=1", "cd /usr":
                await runner.run(f"{command}; export PATH=/usr/bin:/bin", session="work", tenant="coder")


async def write_fixture():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "runs.db")
        async with Runner(shop(), store=path, host="local") as runner:
            await runner.run("hello", run_id="completed")
            await runner.run("hello", run_id="turn", session="chat")
            await runner.run("refund", run_id="paused", session="chat")
        await write_other_tenants(path)
        with closing(sqlite3.connect(path)) as database:
            FIXTURE.write_text("\n".join(database.iterdump()) + "\n")


if __name__ == "__main__":
    asyncio.run(write_fixture())
