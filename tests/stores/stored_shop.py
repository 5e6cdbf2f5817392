"""The program behind the stored-format fixture. Run this file to write the fixture again."""

import asyncio
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from greenroom import Agent, Context, Runner, tool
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


async def write_fixture():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "runs.db")
        async with Runner(shop(), store=path, host="local") as runner:
            await runner.run("hello", run_id="completed")
            await runner.run("hello", run_id="turn", session="chat")
            await runner.run("refund", run_id="paused", session="chat")
        with closing(sqlite3.connect(path)) as database:
            FIXTURE.write_text("\n".join(database.iterdump()) + "\n")


if __name__ == "__main__":
    asyncio.run(write_fixture())
