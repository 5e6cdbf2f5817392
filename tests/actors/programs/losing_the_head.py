"""Kills the head of its private Ray under two runs, then resumes them on a new one."""

import asyncio
import sqlite3
from contextlib import closing

import psutil

from greenroom import Agent, HostError, Runner, tool
from greenroom.testing import ScriptedModel, call
from support import Effects, call_then_report

effects = Effects("effects.txt")


@tool(idempotent=True)
async def wait() -> str:
    effects.add("entered")
    await effects.wait_for("proceed")
    return "Done."


async def main():
    agent = Agent("lead", ScriptedModel(call_then_report(call("wait"))), tools=[wait])
    async with Runner(agent, store="runs.db") as runner:
        from greenroom_ray import head

        runs = [runner.run("Go") for _ in range(12)]
        await effects.wait_for("entered", 12)
        patience, head.PROBE_SECONDS = head.PROBE_SECONDS, 0.2
        (server,) = [each for each in psutil.Process().children() if each.name() == "gcs_server"]
        server.kill()
        errors = await asyncio.gather(*runs, return_exceptions=True)
        errors += await asyncio.gather(runner.run("Go"), return_exceptions=True)
        assert all(isinstance(each, HostError) and "head does not answer" in str(each) for each in errors), errors
    head.PROBE_SECONDS = patience
    effects.add("proceed")
    with closing(sqlite3.connect("runs.db")) as database, database:
        database.execute("UPDATE owners SET expires_at = 0")
    async with Runner(agent, store="runs.db") as runner:
        assert [(await runner.resume(each.id)).output for each in runs] == ["Done."] * 12


if __name__ == "__main__":
    asyncio.run(main())
