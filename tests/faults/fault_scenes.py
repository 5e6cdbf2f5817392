"""Agents that the fault tests share. As a program, it is a second process on the same store."""

import asyncio
import os
import signal
import sys
from contextlib import asynccontextmanager, suppress

from greenroom import Agent, Approve, Conflict, Context, Operations, Reject, Runner, tool
from greenroom.testing import ScriptedModel, call
from support import Effects, call_then_report

LEASE_HOLDERS = "greenroom.stores.sql", "greenroom.runner.coordinator.service"


def calling(tools, *calls, name="clerk"):
    return Agent(name, ScriptedModel(call_then_report(*calls)), tools=tools)


def refunder(effects, **options):
    @tool(approval=True, **options)
    async def refund(ctx: Context) -> str:
        effects.add(f"refund {ctx.run_id}")
        return "refunded"

    return calling([refund], call("refund"))


def held(effects, name="work", **options):
    """A tool that begins, and finishes once the test says "release"."""

    async def work() -> str:
        effects.add(f"{name} began")
        await effects.wait_for("release")
        effects.add(f"{name} ended")
        return "worked"

    return tool(work, name=name, **options)


def results_in(history):
    return [result.text for message in history for result in message.tool_results]


@asynccontextmanager
async def program(role, store, effects):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, __file__, role, store, effects.path),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def resume_on_request(store, effects):
    async with Runner(refunder(effects), store=store, host="local") as runner:
        print("ready", flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            run_id, interrupt, way = line.split()
            try:
                result = await runner.resume(run_id, {interrupt: Approve() if way == "approve" else Reject("")})
                print(result.output, flush=True)
            except Conflict:
                print("conflict", flush=True)


async def submit_and_die(store, effects):
    for module in LEASE_HOLDERS:
        sys.modules[module].LEASE_SECONDS = 0.3
    async with Runner(refunder(effects), store=store, host="local") as runner:
        run = runner.run("the only copy", session="s")
        await run.recorded()
        print(run.id, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


async def cancel_from_afar(store, _):
    async with Operations(store) as operations:
        print((await operations.cancel("r", reason="From afar.")).status)


if __name__ == "__main__":
    asyncio.run(globals()[sys.argv[1]](sys.argv[2], Effects(sys.argv[3])))
